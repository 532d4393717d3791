"""Linear algebra on a chain's Laplacian I - P, dense and sparse."""

from contextlib import suppress

import numpy as np
from scipy import sparse
from scipy.sparse import linalg


def build_laplacian(off_diagonal: sparse.csr_array) -> sparse.csr_array:
    """Return I - P, with its diagonal summed from `off_diagonal` to avoid cancellation."""
    return sparse.csr_array(sparse.diags_array(off_diagonal.sum(axis=1)) - off_diagonal)


def factor_dense(off_diagonal: np.ndarray) -> np.ndarray:
    """Return the LU factors, packed as in LAPACK, of the irreducible Laplacian of `off_diagonal`.

    Each pivot is a sum of probabilities, as in Grassmann, Taksar and Heyman (1985). No term
    is subtracted, so a transition probability below machine epsilon keeps its relative accuracy.
    """
    flow = off_diagonal.copy()
    for k in range(len(flow) - 1):
        flow[k, k + 1 :] += flow[k, :k] @ flow[:k, k + 1 :]
        flow[k + 1 :, k] += flow[k + 1 :, :k] @ flow[:k, k]
        exit_probability = flow[k, k + 1 :].sum()
        flow[k + 1 :, k] /= exit_probability
        flow[k, k] = -exit_probability
    flow[-1, -1] = 0
    return -flow


def solve_pinned(matrix: sparse.csr_array, rhs: np.ndarray, pinned_state: int) -> np.ndarray:
    """Return x with `matrix` @ x = `rhs` and x[`pinned_state`] = 0, for a singular Laplacian.

    A Krylov method converges for a fast-mixing chain, whose LU factors are nearly dense. If it
    fails, the chain mixes slowly and has small separators, so sparse LU is inexpensive.
    """
    is_free = np.arange(matrix.shape[0]) != pinned_state
    system = sparse.csr_array(matrix[is_free][:, is_free])
    jacobi = sparse.diags_array(1 / system.diagonal())
    solution = np.zeros(rhs.shape)
    for column in range(rhs.shape[1]):
        solution[is_free, column], exit_code = linalg.gcrotmk(
            system, rhs[is_free, column], M=jacobi, rtol=1e-12, maxiter=15
        )
        if exit_code:
            solution[is_free] = _factor_sparse(system).solve(rhs[is_free])
            break
    return solution


def compute_min_eigenvalue(
    matrix: sparse.csr_array, null_vector: np.ndarray | None = None
) -> float:
    """Return the minimum eigenvalue of a symmetric `matrix` whose spectrum is in [0, 2].

    Lanczos iteration converges when the chain mixes fast. Otherwise a shift is bisected by
    Sylvester's law of inertia, until shift-invert iteration converges. The eigenvalue of
    `null_vector` is excluded.
    """
    size = matrix.shape[0]
    excluded = np.zeros(size) if null_vector is None else null_vector
    start = np.random.default_rng(0).standard_normal(size)

    def project_vector(vector: np.ndarray) -> np.ndarray:
        return vector - excluded * (excluded @ vector)

    def compute_max_eigenvalue(matvec: object, max_restarts: int) -> float:
        operator = linalg.LinearOperator(matrix.shape, matvec, dtype=float)
        options = {"which": "LA", "ncv": 30, "maxiter": max_restarts, "tol": 1e-10}
        return linalg.eigsh(operator, 1, v0=project_vector(start), **options)[0][0]

    with suppress(linalg.ArpackNoConvergence):
        return 3 - compute_max_eigenvalue(
            lambda v: project_vector(3 * v - matrix @ v), max_restarts=60
        )

    low, high = -1e-13, 2.0
    shift = low
    while high - low > 1e-14:
        factors = _factor_sparse(matrix - shift * sparse.eye_array(size))
        count_below_shift = np.count_nonzero(factors.U.diagonal() < 0)
        count_below_shift -= null_vector is not None and shift > 0
        if count_below_shift > 0:
            high = shift
        else:
            low = shift
            with suppress(linalg.ArpackNoConvergence):
                return shift + 1 / compute_max_eigenvalue(
                    lambda v, f=factors: project_vector(f.solve(project_vector(v))), 1
                )
        shift = (low + high) / 2
    return high


def _factor_sparse(matrix: sparse.csr_array) -> linalg.SuperLU:
    # Diagonal pivots are stable for a Laplacian, and the signs of diag(U) give the inertia.
    return linalg.splu(
        matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
