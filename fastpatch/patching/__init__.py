"""Walks a model, recognises modules by their behaviour, swaps them, undoes that and reports."""
