"""Holds this checkout to what earlier releases compiled."""
