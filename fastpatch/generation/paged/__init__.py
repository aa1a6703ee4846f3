"""Decoding on a cache in pages, in which rows come and go, and concurrent calls share their steps."""
