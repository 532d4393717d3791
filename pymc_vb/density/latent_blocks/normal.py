"""Integrating out a conditionally normal array: independent effects, or a Markov chain.

The integral is the density at the conditional mean, times the conditional volume. The gradient in
that mean is zero, so it need not be differentiated.
"""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Variable, graph_replace
from scipy.linalg.blas import dtbsv

from pymc_vb.core.compiled import Matrix
from pymc_vb.density.dependence import Trace
from pymc_vb.density.latent_blocks.block import BlockTerms, Integral, IntegratedBlock, sum_by_index
from pymc_vb.density.latent_blocks.polynomial import expand_quadratic
from pymc_vb.density.latent_blocks.tridiagonal import MEAN, MULTIPLIER, PIVOT, TridiagonalSolve

_LOG_TWO_PI = np.log(2 * np.pi)


class NormalBlock(IntegratedBlock):
    """A normal with precision L D Lᵀ. The parameters are its mean, any subdiagonal, and D."""

    def draw_values(self, parameters: Matrix, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return a draw from the normal distribution with `parameters`, and its log density."""
        (mean, *multipliers, pivots), noise = parameters, rng.standard_normal(self.order.size)
        logp = (np.log(pivots).sum() - noise @ noise - noise.size * _LOG_TWO_PI) / 2
        offset = noise / np.sqrt(pivots)
        if multipliers:  # the rows of Lᵀ in banded form, whose unit diagonal is not read
            offset = dtbsv(1, parameters[1:], offset, diag=True)
        return mean + offset, float(logp)


def integrate_normal(
    variable: Variable, block: BlockTerms, given: Mapping[Variable, Trace]
) -> Integral | None:
    """Return the integral of the terms of `block`, if they are quadratic in `variable`."""
    shape, size, ranks = given[variable].shape or (), block.order.size, np.argsort(block.order)
    logps, is_chain = [term.logp for term in block.terms], any(t.is_pairwise for t in block.terms)
    if (series := expand_quadratic(logps, variable, np.ones(shape))) is None:
        return None

    def sum_coefficients(series: list[list[Variable]], power: int) -> Variable:
        pairs = zip(series, block.terms, strict=True)
        return sum_by_index([(x[power], term.last) for x, term in pairs if len(x) > power], size)

    def sum_gradients(arrays: list[Variable]) -> Variable:
        total = pt.add(*(array.sum() for array in arrays))
        gradient = pt.grad(total, variable, disconnected_inputs="ignore").reshape((size,))
        return gradient if (ranks == np.arange(size)).all() else gradient[block.order]

    if is_chain:
        # Along alternating signs, only a term's product of two entries changes its coefficient.
        alternating = expand_quadratic(logps, variable, (-1.0) ** ranks.reshape(shape)) or []
        links = (sum_coefficients(alternating, 2) - sum_coefficients(series, 2)) / 2
        system = [-sum_gradients([x[1] for x in series if len(x) > 1]), links, sum_gradients(logps)]
    else:
        system = [-2 * sum_coefficients(series, 2), sum_coefficients(series, 1)]
    system = graph_replace(system, {variable: pt.zeros(shape, "float64")}, strict=False)
    if is_chain:
        log_determinant, table = TridiagonalSolve()(*system)
        parameters = [table[MEAN], table[MULTIPLIER], table[PIVOT]]
    else:
        log_determinant, parameters = pt.log(system[0]), [system[1] / system[0], system[0]]
    mean = disconnected_grad(parameters[0])
    mean = (mean if (ranks == np.arange(size)).all() else mean[ranks]).reshape(shape)
    terms = graph_replace(logps, {variable: mean}, strict=False)
    terms += [-log_determinant / 2, pt.constant(size * _LOG_TWO_PI / 2), *block.other_terms]
    return Integral(NormalBlock(variable, block.order, parameters), terms)
