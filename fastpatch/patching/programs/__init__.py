"""Runs a patched layer's calls as a program, which is traced once for all equal layers and all sizes."""
