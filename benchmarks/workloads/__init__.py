"""The plain `fmhagen.attention` call on the shapes and conditions of real programs."""
