"""Reductions and scans along one axis."""
