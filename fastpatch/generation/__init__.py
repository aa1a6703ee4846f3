"""Replays the decode steps of generate. docs/how-it-works.md follows one call through these files."""
