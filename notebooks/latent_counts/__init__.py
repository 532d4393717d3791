"""Epidemics with latent counts, as Markov processes: data, models, backtests and plots."""
