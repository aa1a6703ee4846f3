"""Experts on any number of tokens, with gradients. A slot is one choice of an expert by a token."""
