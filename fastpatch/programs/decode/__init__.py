"""A decode step's operators are traced, rewritten by an ordered list of patterns, and launched as programs."""
