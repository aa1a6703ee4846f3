"""Our decoding loops, which transformers calls in place of its own."""
