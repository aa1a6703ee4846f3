"""Sparse attention in a model: its rule, and what its layers run."""
