"""The ops as nn.Modules."""
