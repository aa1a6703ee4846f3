"""Gives a program its backward half, so that autograd sees one node where it would have recorded every line."""
