"""Components: local approximations of a density, used as metrics, maps and reference densities."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import gammaln

from pymc_vb.core.compiled import (
    Cube,
    Float,
    IndexMatrix,
    Indices,
    Int,
    Matrix,
    Struct,
    Vector,
    jit_helper,
)
from pymc_vb.core.histograms import Histograms
from pymc_vb.core.metric import ROOT, ROOT_TRANSPOSE, Metric
from pymc_vb.core.plugins import build_plugin_table, call_plugin
from pymc_vb.core.state import OFFSET_VECTOR, State


@dataclass
class Component:
    """A Student-t fit to one region, with the tuning of the moves in that region."""

    centre: Vector
    metric: Metric
    histograms: Histograms = field(default_factory=Histograms)
    weight: float = 1.0
    #: The step size, and the mean integration time of a trajectory.
    step: float = 0.25
    path: float = np.pi / 2
    #: The square root of the mean curvature in whitened coordinates.
    frequency: float = 1.0
    #: The maximum number of times that the step size may be halved.
    refinements: int = 0
    #: The probability that a single short step accompanies a trajectory.
    short_step_rate: float = 0.0
    #: The state of `StepSizeAdapter`.
    gain: float = 0.0
    reversals: float = 0.0
    #: The component whose gradient approximates the reference's, or None for this one.
    anchor: int | None = None


class Mixture(Struct):
    """Components packed for compiled code. The first `n_reference` form the reference density.

    If `n_reference` is 0 the reference is flat. Weights are normalised within the reference, and
    relative elsewhere. `attempt_counts` and `acceptance_sums` feed the step size adapter.
    """

    n_reference: Int
    df: Float
    max_steps: Int
    short_step_rate: Float
    centre: Matrix
    scale: Matrix
    sd: Matrix
    factor_table: IndexMatrix
    weight: Vector
    log_volume: Vector
    log_constant: Vector
    edges: Cube
    probability: Cube
    quartiles: Cube
    step: Vector
    path: Vector
    frequency: Vector
    refinements: Indices
    anchor: Indices
    attempt_counts: Vector
    acceptance_sums: Vector
    responsibilities: Vector

    def __init__(
        self, components: Sequence[Component], n_reference: int = 0, max_steps: int = 1024
    ) -> None:
        self.components, self.n_reference, self.max_steps = components, n_reference, max_steps
        self._metrics = metrics = [component.metric for component in components]
        self.scale = np.array([metric.scale for metric in metrics], float)
        self.sd = np.array([metric.marginal_sd for metric in metrics], float)
        self.factor_table = build_plugin_table([metric.factor for metric in metrics])
        for name in ("edges", "probability", "quartiles"):
            setattr(self, name, np.array([getattr(c.histograms, name) for c in components], float))
        for name in ("centre", "weight", "step", "path", "frequency"):
            setattr(self, name, np.array([getattr(c, name) for c in components], float))
        self.refinements = np.array([component.refinements for component in components])
        self.short_step_rate = max(component.short_step_rate for component in components)
        anchors = [k if c.anchor is None else c.anchor for k, c in enumerate(components)]
        self.anchor, zeros = np.array(anchors), np.zeros((3, len(components)))
        self.attempt_counts, self.acceptance_sums, self.responsibilities = zeros

        # `df` grows with dimension, since heavy tails would inflate the radius's variance.
        d = self.centre.shape[1]
        self.df = df = 8.0 + 4 * d
        self.weight[:n_reference] /= self.weight[:n_reference].sum()
        self.log_volume = np.array([metric.log_volume for metric in metrics])
        log_normaliser = gammaln((df + d) / 2) - gammaln(df / 2) - d / 2 * np.log(df * np.pi)
        self.log_constant = np.log(self.weight) - self.log_volume + log_normaliser
        self.pack_fields()


@jit_helper
def record_acceptance(mixture: Mixture, k: int, probability: float) -> None:
    """Record the acceptance `probability` of a move at the step size of component `k`."""
    mixture.attempt_counts[k] += 1
    mixture.acceptance_sums[k] += probability


@jit_helper
def compute_dot(a: Vector, b: Vector) -> float:
    """Return the inner product of `a` and `b`, without the overhead of a BLAS call."""
    total = 0.0
    for i in range(a.size):
        total += a[i] * b[i]
    return total


@jit_helper
def apply_factor(mixture: Mixture, k: int, operation: int, vector: Vector, output: Vector) -> None:
    """Write `operation` of component `k`'s correlation factor, applied to `vector`, to `output`."""
    if mixture.factor_table[k, 0]:
        call_plugin(mixture.factor_table, k, (operation, vector, output))
    else:
        for i in range(vector.size):
            output[i] = vector[i]


@jit_helper
def whiten_row(
    state: State, mixture: Mixture, k: int, row: int, operation: int, output: Vector
) -> None:
    """Standardise `row` by component `k` into OFFSET_VECTOR; write its `operation` to `output`."""
    position, offset = state.position, state.work[OFFSET_VECTOR]
    centre, scale = mixture.centre, mixture.scale
    for i in range(offset.size):
        offset[i] = (position[row, i] - centre[k, i]) / scale[k, i]
    apply_factor(mixture, k, operation, offset, output)


@jit_helper
def whiten_gradient(state: State, mixture: Mixture, k: int, row: int, output: Vector) -> None:
    """Write the gradient of `row` in the whitened coordinates of component `k` to `output`."""
    scaled = state.work[OFFSET_VECTOR]
    for i in range(scaled.size):
        scaled[i] = state.gradient[row, i] * mixture.scale[k, i]
    apply_factor(mixture, k, ROOT_TRANSPOSE, scaled, output)


@jit_helper
def write_displacement(
    state: State, mixture: Mixture, k: int, origin: Vector, whitened: Vector, row: int
) -> None:
    """Set the continuous coordinates of `row` to `origin` plus a `whitened` offset."""
    position, scale, offset = state.position, mixture.scale, state.work[OFFSET_VECTOR]
    apply_factor(mixture, k, ROOT, whitened, offset)
    for i in range(offset.size):
        position[row, i] = origin[i] + scale[k, i] * offset[i]
