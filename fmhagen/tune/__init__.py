"""The search for the fastest plan of a spec at one shape."""
