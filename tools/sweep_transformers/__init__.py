"""Compare fmhagen with eager attention in every model type of Transformers, on the CPU."""
