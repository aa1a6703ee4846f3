"""The cross-entropy of an output layer."""
