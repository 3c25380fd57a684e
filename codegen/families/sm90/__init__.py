"""Hopper up to head_dim 256."""
