"""The stationary distribution of a finite chain, and the chain as an operator on L²(π)."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.special import logsumexp

from pymc_vb.finite.matrices import (
    Matrix,
    get_tolerance,
    read_matrix,
    remove_diagonal,
    should_use_dense,
)
from pymc_vb.finite.solvers import build_laplacian, factor_dense, solve_pinned


@dataclass(frozen=True)
class Chain:
    """A chain restricted to its recurrent states, which are the support of π.

    π is stored as `log_stationary`, because its tails may underflow while their ratios are needed.
    """

    state_count: int
    recurrent: np.ndarray
    off_diagonal: sparse.csr_array
    log_stationary: np.ndarray
    reversible: bool

    @property
    def stationary(self) -> np.ndarray:
        return np.exp(self.log_stationary)

    def build_operator(self) -> sparse.csr_array:
        """Return I - P in an orthonormal basis of L²(π), symmetric if P is reversible."""
        if len(self.recurrent) == 1:
            raise ValueError(
                f"P ends in the absorbing state {self.recurrent[0]}, so every function is constant "
                "under π and P has no spectrum. Pass a chain with at least two recurrent states."
            )
        if not np.isfinite(self.log_stationary).all():
            raise ValueError(
                "The stationary distribution of this sparse, non-reversible chain underflows on "
                "some states. Remove the states to which `stationary` gives zero."
            )
        return self._reweight_matrix(build_laplacian(self.off_diagonal), 0.5)

    def make_reversible(self) -> "Chain":
        """Return the chain (P + P*) / 2, which has the same π and the same Dirichlet form."""
        reversed_flow = self._reweight_matrix(self.off_diagonal, 1).T
        off_diagonal = sparse.csr_array(self.off_diagonal + reversed_flow) / 2
        return replace(self, off_diagonal=off_diagonal, reversible=True)

    def _reweight_matrix(self, matrix: sparse.csr_array, power: float) -> sparse.csr_array:
        entries = matrix.tocoo(copy=True)
        log_ratios = self.log_stationary[entries.row] - self.log_stationary[entries.col]
        entries.data *= np.exp(power * log_ratios)
        return entries.tocsr()


def read_chain(P: Matrix, name: str = "P") -> Chain:
    """Validate the transition matrix `P`, and return it as a `Chain` with its stationary π."""
    off_diagonal = remove_diagonal(read_matrix(P, name))
    state_count = off_diagonal.shape[0]
    recurrent = _find_closed_class(off_diagonal, name)
    if len(recurrent) < state_count:
        off_diagonal = off_diagonal[recurrent][:, recurrent]
    log_stationary = _solve_detailed_balance(off_diagonal, get_tolerance(P))
    reversible = log_stationary is not None
    if log_stationary is None:
        is_dense = should_use_dense(off_diagonal)
        solve_stationary = _solve_stationary_dense if is_dense else _solve_stationary_sparse
        log_stationary = solve_stationary(off_diagonal)
    log_stationary -= logsumexp(log_stationary)
    return Chain(state_count, recurrent, off_diagonal, log_stationary, reversible)


def stationary(P: Matrix) -> np.ndarray:
    """Return the stationary distribution π of the transition matrix `P`.

    Parameters
    ----------
    P : array_like or sparse matrix
        Transition matrix with one closed class. It may be periodic.

    Returns
    -------
    ndarray
        The probability of each state, which is zero for transient states.

    References
    ----------
    Grassmann, Taksar and Heyman (1985). Regenerative analysis and steady state distributions
    for Markov chains. *Operations Research* 33.
    """
    chain = read_chain(P)
    probabilities = np.zeros(chain.state_count)
    probabilities[chain.recurrent] = chain.stationary
    return probabilities


def is_reversible(P: Matrix) -> bool:
    """Return whether π(x) P(x, y) = π(y) P(y, x) for every pair of states.

    Each pair is compared in relative terms, so a violation among rare states is detected.

    Parameters
    ----------
    P : array_like or sparse matrix
        Transition matrix with one closed class.

    Returns
    -------
    bool
    """
    return read_chain(P).reversible


def _find_closed_class(off_diagonal: sparse.csr_array, name: str) -> np.ndarray:
    """Return the states of the closed class of `off_diagonal`; raise ValueError if not unique."""
    class_count, labels = csgraph.connected_components(off_diagonal, connection="strong")
    source, target = (labels[index] for index in off_diagonal.nonzero())
    closed_classes = np.setdiff1d(np.arange(class_count), source[source != target])
    if len(closed_classes) > 1:
        first, second = sorted(int(np.argmax(labels == label)) for label in closed_classes[:2])
        raise ValueError(
            f"{name} has no unique stationary distribution: it has {len(closed_classes)} closed "
            f"classes, and states {first} and {second} never reach each other. "
            "Join the classes, or pass one of them."
        )
    return np.flatnonzero(labels == closed_classes[0])


def _solve_detailed_balance(off_diagonal: sparse.csr_array, tolerance: float) -> np.ndarray | None:
    """Return unnormalised log π, or None if `off_diagonal` violates detailed balance."""
    if off_diagonal.nnz == 0:
        return np.zeros(1)
    forward, backward = off_diagonal.sorted_indices(), off_diagonal.T.tocsr().sorted_indices()
    source, target = forward.nonzero()
    if not np.array_equal((source, target), backward.nonzero()):
        return None
    order, parent = csgraph.breadth_first_order(forward, 0)
    child = order[1:]
    log_ratios = np.log(forward[parent[child], child]) - np.log(forward[child, parent[child]])
    log_stationary = np.zeros(len(order))
    for state, log_ratio in zip(child, log_ratios, strict=True):
        log_stationary[state] = log_stationary[parent[state]] + log_ratio
    imbalance = log_stationary[source] - log_stationary[target] + np.log(forward.data)
    imbalance -= np.log(backward.data)
    return log_stationary if np.abs(imbalance).max() <= tolerance else None


def _solve_stationary_dense(off_diagonal: sparse.csr_array) -> np.ndarray:
    """Return unnormalised log π for `off_diagonal`, by Grassmann-Taksar-Heyman elimination."""
    with np.errstate(divide="ignore"):
        log_flow = np.log(np.abs(factor_dense(off_diagonal.toarray())))
    log_stationary = np.zeros(len(log_flow))
    for k in reversed(range(len(log_stationary) - 1)):
        log_stationary[k] = np.logaddexp.reduce(log_stationary[k + 1 :] + log_flow[k + 1 :, k])
    return log_stationary


def _solve_stationary_sparse(off_diagonal: sparse.csr_array) -> np.ndarray:
    """Return unnormalised log π for `off_diagonal`, by a sparse solve with one value fixed."""
    adjoint = build_laplacian(off_diagonal).T.tocsr()
    # The solution is relative to `pinned_state`, so select the state of highest estimated mass.
    estimate = np.ones(off_diagonal.shape[0])
    for _ in range(200):
        estimate -= adjoint @ estimate / 2
    pinned_state = int(estimate.argmax())
    inflow = off_diagonal[[pinned_state]].toarray().T
    probabilities = solve_pinned(adjoint, inflow, pinned_state)[:, 0]
    probabilities[pinned_state] = 1
    with np.errstate(divide="ignore"):
        return np.log(probabilities.clip(min=0))
