"""Blackwell: tcgen05, with accumulators in tensor memory."""
