"""Dense attention, RoPE and the cache write."""
