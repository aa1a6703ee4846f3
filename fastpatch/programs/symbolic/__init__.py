"""Traces a function once over symbolic sizes, and writes it out as straight-line Python that serves any size."""
