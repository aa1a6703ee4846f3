"""Replays the decode steps of a stock generate() call as CUDA graphs over a static cache."""
