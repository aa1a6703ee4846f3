"""Linear layers, fused with their neighbours."""
