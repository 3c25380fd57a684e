"""What the backward families share: their small kernels, their scratch, and the templates around their roles."""
