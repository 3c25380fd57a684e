"""CuTe DSL helpers. The compiler reads these files as text and copies what a kernel reaches into its module."""
