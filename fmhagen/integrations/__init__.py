"""fmhagen under the calls that other libraries already make."""
