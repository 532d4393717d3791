"""Latent variables that are integrated out of the log density exactly, and drawn afterwards."""
