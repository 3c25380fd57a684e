"""Hopper at head_dim 512."""
