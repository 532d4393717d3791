"""The spectrum of a finite chain on the functions of mean zero."""

import numpy as np
from scipy import linalg, sparse

from pymc_vb.finite.chain import Chain, read_chain
from pymc_vb.finite.matrices import Matrix, get_tolerance, require_dense, should_use_dense
from pymc_vb.finite.solvers import compute_min_eigenvalue
from pymc_vb.finite.variance import compute_relaxation_time


def spectrum(P: Matrix) -> np.ndarray:
    """Return σ(P), the eigenvalues of `P` on zero-mean functions, without the unit eigenvalue.

    Parameters
    ----------
    P : array_like or sparse matrix
        Transition matrix with one closed class, of at most 5,000 states if sparse.

    Returns
    -------
    ndarray
        Eigenvalues by decreasing real part: real if P is reversible, and complex otherwise.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, section 7.
    """
    return _compute_eigenvalues(read_chain(P))


def spectral_gap(P: Matrix) -> float:
    """Return γ = 1 - sup σ(P), the gap that bounds asymptotic variances.

    For a chain that is not reversible this is the gap of (P + P*) / 2, for which
    Var(h, P) ≤ (2 - γ) / γ · Var(h) still holds.

    Parameters
    ----------
    P : array_like or sparse matrix
        Transition matrix with one closed class.

    Returns
    -------
    float
        A number in (0, 2].

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, Theorem 14.
    """
    return 1 / compute_relaxation_time(read_chain(P).make_reversible())


def absolute_gap(P: Matrix) -> float:
    """Return ``1 - max |σ(P)|``, which sets the rate of convergence and is 0 if P is periodic.

    Parameters
    ----------
    P : array_like or sparse matrix
        Transition matrix with one closed class. If it is sparse and not reversible, it may
        have at most 5,000 states.

    Returns
    -------
    float
    """
    chain = read_chain(P)
    if chain.reversible:
        gap = min(1 / compute_relaxation_time(chain), 1 + _compute_min_autocorrelation(chain))
    else:
        gap = 1 - np.abs(_compute_eigenvalues(chain)).max()
    return float(np.clip(gap, 0, 1))


def is_positive(P: Matrix) -> bool:
    """Return whether E[f(X₀) f(X₁)] ≥ 0 for every f, so that no function is antithetic.

    Parameters
    ----------
    P : array_like or sparse matrix
        Transition matrix with one closed class.

    Returns
    -------
    bool

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, Theorem 5.
    """
    return _compute_min_autocorrelation(read_chain(P)) >= -get_tolerance(P)


def _compute_eigenvalues(chain: Chain) -> np.ndarray:
    require_dense(chain.off_diagonal, "The whole spectrum", "`spectral_gap` has no such limit.")
    operator = chain.build_operator().toarray()
    if chain.reversible:
        return (1 - linalg.eigvalsh((operator + operator.T) / 2)[1:]).clip(-1, 1)
    rates = linalg.eigvals(operator)
    return 1 - np.sort(np.delete(rates, np.abs(rates).argmin()))


def _compute_min_autocorrelation(chain: Chain) -> float:
    """Return the minimum lag-1 autocorrelation over all functions of the state of `chain`."""
    operator = chain.build_operator()
    size = operator.shape[0]
    shifted = 2 * sparse.eye_array(size) - (operator + operator.T) / 2
    if should_use_dense(chain.off_diagonal):
        return float(linalg.eigvalsh(shifted.toarray())[0] - 1)
    return float(compute_min_eigenvalue(shifted.tocsr()) - 1)
