"""Dropout whose masks follow from a seed, so that none is ever stored."""
