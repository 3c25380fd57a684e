"""The same rows and peers, for the backward pass."""
