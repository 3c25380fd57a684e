"""Helpers for every architecture."""
