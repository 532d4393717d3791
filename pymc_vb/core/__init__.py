"""Sampler state, plugin tables and the compiled drivers."""
