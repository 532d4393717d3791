"""Compiles the log density of a PyMC model. No other package uses PyTensor's internals."""
