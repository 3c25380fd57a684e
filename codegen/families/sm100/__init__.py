"""Blackwell."""
