"""Pointwise work on small tensors, many operators to a launch."""
