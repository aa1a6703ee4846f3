"""RMS norms and layer norms."""
