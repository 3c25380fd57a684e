"""The compiler: a YAML spec in, the text of a CuTe DSL module out. Imports neither torch nor cutlass."""
