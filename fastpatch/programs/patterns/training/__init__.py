"""Patterns for programs that train. Each op that they choose has a gradient."""
