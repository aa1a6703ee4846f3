"""Decides which forwards of a model may skip their padding, and tells their layers."""
