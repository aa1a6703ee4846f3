"""Rewrites a trace, so that its linear layers and the operators around them share launches of our linear op."""
