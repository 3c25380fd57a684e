"""`load`, `attention` and `spec_for`."""
