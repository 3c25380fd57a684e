"""Hopper: wgmma, with accumulators in registers."""
