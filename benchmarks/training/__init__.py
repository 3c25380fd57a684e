"""Training Transformers models with fmhagen: its loss beside eager attention's, and the cost of a step."""
