"""Checkpoints, stored runs and warm starts."""
