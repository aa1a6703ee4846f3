"""Rewrites a trace, so that neighbouring operators share a launch of one of our ops."""
