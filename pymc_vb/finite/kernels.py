"""Transformations of transition matrices, and the Peskun order."""

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from pymc_vb.finite.chain import stationary
from pymc_vb.finite.matrices import (
    MAX_DENSE_STATES,
    Matrix,
    get_tolerance,
    match_format,
    read_matrix,
    remove_diagonal,
    should_use_dense,
    to_real_array,
)


def lazy(P: Matrix, a: float = 0.5) -> Matrix:
    """Return the kernel aI + (1 - a)P, which holds with probability `a`.

    Parameters
    ----------
    P : array_like or sparse matrix
        Transition matrix.
    a : float, default 0.5
        Holding probability, in [0, 1).

    Returns
    -------
    ndarray or csr_array
        Sparse if `P` is.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, Theorem 2.
    """
    if not 0 <= a < 1:
        raise ValueError(f"a is the probability of holding and must lie in [0, 1), got {a}.")
    rows = read_matrix(P, "P")
    return match_format(float(a) * sparse.eye_array(rows.shape[0]) + (1 - float(a)) * rows, P)


def binomial(P: Matrix, n: int = 1) -> Matrix:
    """Return the binomial modification: a Binomial(2n, ½) number of steps of P.

    It equals [(I + P) / 2]^(2n). The paper's proof prints the power as n.

    Parameters
    ----------
    P : array_like or sparse matrix
        Transition matrix.
    n : int, default 1
        The mean number of steps.

    Returns
    -------
    ndarray or csr_array
        Sparse if `P` is, in which case it may fill in to at most 25 million entries.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, Theorem 6.
    """
    if not isinstance(n, Integral) or n < 1:
        raise ValueError(f"n is the mean number of steps and must be an integer ≥ 1, got {n!r}.")
    lazy_kernel = sparse.csr_array(lazy(P))
    power = lazy_kernel
    for bit in f"{2 * int(n):b}"[1:]:
        power = _multiply_kernels(power, power)
        if bit == "1":
            power = _multiply_kernels(power, lazy_kernel)
    return match_format(power, P)


def sub_metropolis(target: ArrayLike, q: Matrix) -> Matrix:
    """Return the sub-Metropolis-Hastings kernel M_q.

    It moves from x to y with probability min(q(x, y), q(y, x) t(y) / t(x)). The ratio uses q
    unnormalised: normalising its rows first, as the paper's text specifies, changes π.

    Parameters
    ----------
    target : array_like
        The weight t of each state, not necessarily normalised. From a state of weight zero
        every proposal to a state of positive weight is accepted.
    q : array_like or sparse matrix
        Proposal probabilities, with rows that sum to at most 1. The chain holds otherwise.

    Returns
    -------
    ndarray or csr_array
        Sparse if `q` is.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, section 6.
    """
    proposal = remove_diagonal(read_matrix(q, "q", stochastic=False))
    weights = to_real_array(target, "target").astype(float)
    if weights.shape != proposal.shape[:1]:
        raise ValueError(
            f"target needs a weight for each of the {proposal.shape[0]} states of q, "
            f"but has shape {weights.shape}."
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError(
            "target must be finite, non-negative and somewhere positive. "
            "Pass probabilities or weights, not their logs."
        )
    transitions = proposal.tocoo(copy=True)
    if transitions.nnz:
        source_weight, target_weight = weights[transitions.row], weights[transitions.col]
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            reverse_flow = proposal[transitions.col, transitions.row] * target_weight
            reverse_flow /= source_weight
        transitions.data = np.where(
            source_weight > 0,
            np.minimum(transitions.data, reverse_flow),
            transitions.data * (target_weight > 0),
        )
    hold_probabilities = (1 - transitions.sum(axis=1)).clip(min=0)
    return match_format(transitions + sparse.diags_array(hold_probabilities), q)


def peskun_dominates(P1: Matrix, P2: Matrix) -> bool:
    """Return whether P₁ ⪰ P₂: P₁(x, y) ≥ P₂(x, y) for all states x ≠ y.

    If both are reversible, P₁ then has the larger gap and the smaller variance for every h.

    Parameters
    ----------
    P1, P2 : array_like or sparse matrix
        Transition matrices with the same stationary distribution.

    Returns
    -------
    bool

    References
    ----------
    Peskun (1973). Optimum Monte Carlo sampling using Markov chains. *Biometrika* 60.
    """
    first, second = read_matrix(P1, "P1"), read_matrix(P2, "P2")
    if first.shape != second.shape:
        raise ValueError(
            f"P1 has {first.shape[0]} states and P2 has {second.shape[0]}. "
            "The Peskun order compares kernels on the same states."
        )
    tolerance = max(get_tolerance(P1), get_tolerance(P2))
    distance = np.abs(stationary(P1) - stationary(P2)).sum() / 2
    if distance > 10 * tolerance:
        raise ValueError(
            f"P1 and P2 have different stationary distributions, {distance:.3g} apart in total "
            "variation. The Peskun order compares kernels for the same target."
        )
    return bool(remove_diagonal(first - (1 - tolerance) * second).min() >= 0)


def _multiply_kernels(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    """Return `left @ right` with its rows renormalised."""
    state_count = left.shape[0]
    if should_use_dense(left):
        product = sparse.csr_array(left.toarray() @ right.toarray())
    else:
        # Multiply by blocks of rows, to detect excessive fill-in before it is stored.
        blocks, entry_count = [], 0
        for start in range(0, state_count, 1000):
            blocks.append(left[start : start + 1000] @ right)
            entry_count += blocks[-1].nnz
            if entry_count > MAX_DENSE_STATES**2:
                raise ValueError(
                    f"The binomial kernel would have over {MAX_DENSE_STATES**2:,} entries. Use a "
                    "smaller n, or work with lazy(P), of which it is the power 2n."
                )
        product = sparse.vstack(blocks, format="csr")
    # Repeated squaring would otherwise double the row sums' rounding error per step.
    return sparse.csr_array(sparse.diags_array(1 / product.sum(axis=1)) @ product)
