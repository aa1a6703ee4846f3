"""Replays whole forwards, and the forward and backward pass of a training step."""
