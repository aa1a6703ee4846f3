"""Rewrites a layer's program to run on its real tokens alone, if its trace shows that padding changes none of them."""
