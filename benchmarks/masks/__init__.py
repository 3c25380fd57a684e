"""Conditions, mask tensors and chosen keys, each beside what a user would otherwise run."""
