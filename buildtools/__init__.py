"""Compiles csrc/ into fastpatch's CUDA library. Used by setup.py; not installed."""
