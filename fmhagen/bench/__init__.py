"""Time kernels against each other, fairly."""
