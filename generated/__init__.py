"""One module for each shipped spec, written by `fmhagen build specs`."""
