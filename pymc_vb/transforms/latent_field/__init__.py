"""A transport map that standardises a latent Gaussian field given its hyperparameters."""
