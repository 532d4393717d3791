"""Exact spectra, variances and orderings for finite Markov chains.

A transition matrix is a square array or a SciPy sparse matrix whose rows sum to one.
Definitions follow Roberts and Rosenthal (2008), *Variance bounding Markov chains*.
"""

from pymc_vb.finite.chain import is_reversible, stationary
from pymc_vb.finite.examples import example_9
from pymc_vb.finite.kernels import binomial, lazy, peskun_dominates, sub_metropolis
from pymc_vb.finite.spectra import absolute_gap, is_positive, spectral_gap, spectrum
from pymc_vb.finite.variance import asymptotic_variance, variance_bound

__all__ = [
    "absolute_gap",
    "asymptotic_variance",
    "binomial",
    "example_9",
    "is_positive",
    "is_reversible",
    "lazy",
    "peskun_dominates",
    "spectral_gap",
    "spectrum",
    "stationary",
    "sub_metropolis",
    "variance_bound",
]
