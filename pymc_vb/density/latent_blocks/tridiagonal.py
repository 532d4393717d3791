"""The factorisation of a normal chain's tridiagonal precision, as an Op."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable

from pymc_vb.density.digest import hash_source_files

#: Rows of the second output. With precision L D Lᵀ, the multipliers are L's subdiagonal, and the
#: pivots are D. The last two rows are the conditional variances of the entries and the increments.
MEAN, MULTIPLIER, PIVOT, VARIANCE, INCREMENT_VARIANCE = range(5)


class TridiagonalSolve(Op):
    """Solves a symmetric tridiagonal system, and returns its log determinant and a table.

    The matrix is given by its `row_sums` and by `links`, where `links[t]` is entry (t, t − 1) and
    `links[0]` is 0. Unlike the diagonal, row sums stay accurate as a random walk's steps vanish.
    """

    __props__ = ()

    def make_node(self, row_sums: Variable, links: Variable, slope: Variable) -> Apply:
        """Return a node that solves for `slope`, and outputs the log determinant and table."""
        table = pt.dmatrix(shape=(INCREMENT_VARIANCE + 1, slope.type.shape[0]))
        return Apply(self, [row_sums, links, slope], [pt.dscalar(), table])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        """Evaluate `node` on `inputs` in Python, for constant folding."""
        outputs[0][0], outputs[1][0] = _solve_system(*inputs)

    def infer_shape(self, *arguments: Any) -> Any:
        """Return the shapes of the outputs."""
        return [(), (INCREMENT_VARIANCE + 1, *arguments[-1][0])]

    def pullback(self, inputs: Any, outputs: Any, gradients: Any) -> list[Variable]:
        """Return the gradient through the log determinant. The table is not differentiated."""
        scale, table = gradients[0], outputs[1]
        return [scale * table[VARIANCE], -scale * table[INCREMENT_VARIANCE], inputs[2].zeros_like()]


def _solve_system(
    row_sums: np.ndarray, links: np.ndarray, slope: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    n, table = slope.size, np.empty((INCREMENT_VARIANCE + 1, slope.size))
    log_determinant, product = 0.0, 1.0
    excess = solution = multiplier = 0.0
    for t in range(n):
        excess = row_sums[t] - multiplier * excess  # the row sum after elimination
        solution = slope[t] - multiplier * solution
        link = links[t + 1] if t + 1 < n else 0.0
        pivot = excess - link if excess > link else np.nan
        table[MEAN, t], table[MULTIPLIER, t], table[PIVOT, t] = solution, multiplier, pivot
        table[VARIANCE, t], multiplier = excess, link / pivot
        product *= pivot  # a running product avoids nearly all of the logarithms
        if not 1e-100 < product < 1e100:
            log_determinant, product = log_determinant + np.log(product), 1.0
    mean = variance = multiplier = table[INCREMENT_VARIANCE, 0] = 0.0
    for t in range(n - 1, -1, -1):
        inverse = 1 / table[PIVOT, t]
        if t + 1 < n:
            table[INCREMENT_VARIANCE, t + 1] = (
                inverse + (table[VARIANCE, t] * inverse) ** 2 * variance
            )
        table[MEAN, t] = mean = table[MEAN, t] * inverse - multiplier * mean
        table[VARIANCE, t] = variance = inverse + multiplier**2 * variance
        multiplier = table[MULTIPLIER, t]
    return np.array(log_determinant + np.log(product)), table


def make_numba_function(op: TridiagonalSolve, **_: Any) -> tuple[Callable[..., Any], str]:
    """Return the numba function of `op`, and its key in the disk cache."""
    key = hash_source_files(__file__)
    return numba.njit(_solve_system, error_model="numpy"), key
