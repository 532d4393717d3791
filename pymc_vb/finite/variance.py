"""Exact asymptotic variances, from the Poisson equation."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from pymc_vb.finite.chain import Chain, read_chain
from pymc_vb.finite.matrices import Matrix, require_dense, should_use_dense, to_real_array
from pymc_vb.finite.solvers import (
    build_laplacian,
    compute_min_eigenvalue,
    factor_dense,
    solve_pinned,
)


def asymptotic_variance(P: Matrix, h: ArrayLike | Callable[[int], float]) -> float | np.ndarray:
    """Return Var(h, P), the limit of n times the variance of the mean of h over n steps.

    Parameters
    ----------
    P : array_like or sparse matrix
        Transition matrix with one closed class. It need not be reversible or aperiodic.
    h : array_like or callable
        The value at each state, a matrix with a column for each function, or a function
        of the state's index.

    Returns
    -------
    float or ndarray
        One variance for each function.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, equation 1.
    """
    chain = read_chain(P)
    values = to_real_array([h(x) for x in range(chain.state_count)] if callable(h) else h, "h")
    if values.ndim not in (1, 2) or len(values) != chain.state_count:
        raise ValueError(
            f"h needs a value, or a row of values, for each of the {chain.state_count} states, "
            f"but has shape {values.shape}."
        )
    columns = values.reshape(chain.state_count, -1)[chain.recurrent].astype(float)
    if not np.isfinite(columns).all():
        raise ValueError("h holds NaN or inf. Give it a finite value at every recurrent state.")
    centred = columns - chain.stationary @ columns
    if should_use_dense(chain.off_diagonal):
        free_states, factors = _factor_pinned_laplacian(chain)
        potential = np.zeros_like(centred)
        potential[free_states] = _solve_lu(factors, centred[free_states])
    else:
        pinned_state = int(chain.log_stationary.argmax())
        potential = solve_pinned(build_laplacian(chain.off_diagonal), centred, pinned_state)
    variances = (chain.stationary @ (centred * (2 * potential - centred))).clip(min=0)
    return float(variances[0]) if values.ndim == 1 else variances


def variance_bound(P: Matrix) -> float:
    """Return the minimum K with Var(h, P) ≤ K Var(h) for every h.

    For a reversible chain with gap γ it is (2 - γ) / γ, which sharpens the paper's 2 / γ.
    For a non-reversible chain, (2 - γ) / γ is an upper bound on K.

    Parameters
    ----------
    P : array_like or sparse matrix
        Transition matrix with one closed class. If it is sparse and not reversible, it may
        have at most 5,000 states.

    Returns
    -------
    float

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, Theorem 14.
    """
    return max(2 * compute_relaxation_time(read_chain(P)) - 1, 0.0)


def compute_relaxation_time(chain: Chain) -> float:
    """Return the maximum ⟨h, (I - P)⁻¹h⟩ over standardised h, which is 1 / γ if P is reversible."""
    operator = chain.build_operator()
    sqrt_stationary = np.exp(chain.log_stationary / 2)
    if chain.reversible and not should_use_dense(chain.off_diagonal):
        gap = compute_min_eigenvalue((operator + operator.T) / 2, sqrt_stationary)
        return 1 / max(float(gap), float(np.finfo(float).eps))
    require_dense(
        chain.off_diagonal,
        "The sharp constant of a non-reversible chain",
        "Bound it by (2 - gap) / gap with `spectral_gap`.",
    )
    # The inverse's maximum eigenvalue keeps its relative accuracy, unlike the minimum of I - P.
    free_states, factors = _factor_pinned_laplacian(chain)
    log_sqrt_stationary = chain.log_stationary[free_states] / 2
    with np.errstate(divide="ignore"):
        log_factors = np.log(np.abs(factors)) + log_sqrt_stationary[:, None] - log_sqrt_stationary
        factors = np.sign(factors) * np.exp(log_factors)
    centring = np.eye(len(sqrt_stationary)) - np.outer(sqrt_stationary, sqrt_stationary)
    inverse = centring[:, free_states] @ _solve_lu(factors, centring[free_states])
    return float(linalg.eigvalsh(inverse + inverse.T)[-1] / 2)


def _factor_pinned_laplacian(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    """Return all states of `chain` except the mode, and the LU factors of I - P on them."""
    order = np.argsort(chain.log_stationary)
    return order[:-1], factor_dense(chain.off_diagonal.toarray()[np.ix_(order, order)])[:-1, :-1]


def _solve_lu(factors: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    return linalg.lu_solve((factors, np.arange(len(factors))), rhs)
