"""Fitting one model to many data sets."""
