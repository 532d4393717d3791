"""Lanczos iteration on the Hessian, with products from finite differences of gradients."""

import numpy as np

from pymc_vb.core.compiled import ZERO, Matrix, Vector, jit_function
from pymc_vb.core.components import Mixture, compute_dot, write_displacement
from pymc_vb.core.state import PROPOSAL_ROW, SEARCH_ROW, State, copy_row, evaluate_row
from pymc_vb.search.lbfgs import SPACING, write_whitened_gradient

LATEST, PREVIOUS, PRODUCT, GRADIENT = range(4)  # rows of the scratch matrix


@jit_function
def run_lanczos(
    state: State, mixture: Mixture, scales: Vector, scratch: Matrix, out: Matrix
) -> int:
    """Tridiagonalise the negative Hessian at SEARCH_ROW into `out`, and return the row count.

    The initial vector is `scratch[LATEST]`, in the whitened coordinates of component 0 times
    `scales`. Iteration stops early at a support boundary or an invariant subspace.
    """
    latest, previous = scratch[LATEST], scratch[PREVIOUS]
    product, gradient = scratch[PRODUCT], scratch[GRADIENT]
    spacing, off_diagonal = SPACING if state.has_gradient else np.sqrt(SPACING), 0.0
    write_whitened_gradient(state, mixture, SEARCH_ROW, SPACING, gradient)
    copy_row(state, SEARCH_ROW, PROPOSAL_ROW)
    for n in range(len(out)):
        for i in range(product.size):
            product[i] = spacing * scales[i] * latest[i]
        write_displacement(state, mixture, ZERO, state.position[SEARCH_ROW], product, PROPOSAL_ROW)
        if evaluate_row(state, PROPOSAL_ROW) == -np.inf:
            return n
        write_whitened_gradient(state, mixture, PROPOSAL_ROW, SPACING, product)
        for i in range(product.size):
            product[i] = (gradient[i] - product[i]) * scales[i] / spacing - off_diagonal * previous[
                i
            ]
        diagonal = compute_dot(product, latest)
        for i in range(product.size):
            product[i] -= diagonal * latest[i]
        if n:
            out[n, n - 1] = off_diagonal
        out[n, n], off_diagonal = diagonal, np.sqrt(compute_dot(product, product))
        if not spacing * abs(diagonal) < off_diagonal < np.inf:
            return n + np.isfinite(diagonal)
        for i in range(product.size):
            previous[i], latest[i] = latest[i], product[i] / off_diagonal
    return len(out)
