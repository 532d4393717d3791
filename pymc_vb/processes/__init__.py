"""Markov processes that are written as one time step, and their forecasts."""
