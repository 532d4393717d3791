"""A chain's points and counters, with the density evaluation and the Metropolis test."""

import numpy as np

from pymc_vb.core.angles import compute_log_window, draw_turns
from pymc_vb.core.compiled import (
    ONE,
    Bytes,
    Flag,
    Flags,
    IndexMatrix,
    Indices,
    Int,
    Matrix,
    Rng,
    Struct,
    Vector,
    jit_function,
    jit_helper,
    make_index_constants,
)
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.histograms import PROPOSAL_BIN_COUNT, STRIDE
from pymc_vb.core.numba_internals import call_with_fallback, handle_signals
from pymc_vb.core.plugins import build_plugin_table, evaluate_plugin
from pymc_vb.core.target import LogpFunction, Target
from pymc_vb.core.transform import FORWARD, INVERSE, PULL_BACK

#: Rows of the state. The replica on rung r of a ladder is in TARGET_ROW + r.
PROPOSAL_ROW, SCRATCH_ROW, SEARCH_ROW, TARGET_ROW = make_index_constants(4)

# Indices of `State.counters`. The first three count all evaluations; the rest are for T = 1.
EVAL_COUNT, NONFINITE_GRADIENT_COUNT, EVALS_SINCE_SIGNAL_CHECK = range(3)
MOVE_COUNT, ACCEPTANCE_SUM, JUMP_COUNT, JUMP_ACCEPTANCE_SUM = range(3, 7)
DIVERGENCE_COUNT, KINETIC_ENERGY, STEP_SIZE = range(7, 10)
REFINED_COUNT = 10  # trajectories that halved the step size
FULLY_REFINED_COUNT = 11  # trajectories that used every refinement of the step size
SMOOTH_ACCEPTANCE_SUM = 12  # acceptance if the density had no boundaries or discontinuities

# Rows of `State.work`. Any helper may overwrite the first three; each driver defines the others.
OFFSET_VECTOR, PRODUCT_VECTOR, WHITENED_VECTOR, FIRST_DRIVER_VECTOR = range(4)
_WORK_VECTOR_COUNT = 9


class State(Struct):
    """The mutable state of one chain.

    Each row holds a position in the coordinates of `config`, with its log density, its gradient
    and the `order` of its sorted components. `support` has the proposal range and stride of each
    swept coordinate. `angle_centres` has the centre of each angle's window, or NaN for none.
    """

    logp_function: LogpFunction
    write_terms: LogpFunction
    relaxed_logp: LogpFunction
    memory: Bytes
    has_gradient: Flag
    evals_per_millisecond: Int
    rng: Rng
    position: Matrix
    gradient: Matrix
    logp: Vector
    order: IndexMatrix
    model_position: Vector
    is_transformed: Flag
    kernel_table: IndexMatrix
    latent_table: IndexMatrix
    transform_table: IndexMatrix
    sorting_table: IndexMatrix
    is_integer: Flags
    is_label: Flags
    is_latent: Flags
    has_exact_support: Flags
    support: Matrix
    bin_edges: Matrix
    angles: Indices
    angle_centres: Vector
    work: Matrix
    counters: Vector

    def __init__(
        self,
        target: Target,
        rng: np.random.Generator,
        support: Matrix | None = None,
        replica_count: int = 1,
    ) -> None:
        structure, row_count = target.structure, TARGET_ROW + replica_count
        d, n_swept = structure.n_continuous, structure.n_swept
        self.logp_function, self.write_terms = target.logp, target.write_terms or target.logp
        self.relaxed_logp = target.relaxed_logp or target.logp
        self.memory, self.has_gradient, self.rng = target.memory, target.has_gradient, rng
        self.evals_per_millisecond = int(1000 / max(target.cost, 1)) + 1
        self.position, self.gradient = np.zeros((row_count, d + n_swept)), np.zeros((row_count, d))
        self.logp, self.model_position = np.full(row_count, -np.inf), np.zeros(d + n_swept)
        self.is_integer = np.arange(n_swept) >= structure.n_real
        self.has_exact_support = np.zeros(n_swept, bool) | structure.has_exact_support
        low, high = (np.zeros((n_swept, 2)) if support is None else support).T
        real = slice(structure.n_real)
        self._prior_bin_edges = np.linspace(low[real], high[real], PROPOSAL_BIN_COUNT + 1).T
        self._prior_strides = np.sqrt(high - low + 1)  # the scale of a Poisson count
        self.support = np.column_stack([low, high, self._prior_strides])
        self.angles, self.angle_centres = structure.angles, np.full(structure.angles.size, np.nan)
        self.work = np.zeros((_WORK_VECTOR_COUNT, d))
        self.counters = np.zeros(SMOOTH_ACCEPTANCE_SUM + 1)
        self.set_config(SamplerConfig())

    def set_config(self, config: SamplerConfig) -> None:
        """Set the kernels and transforms from `config`. The caller must then reset every row."""
        self.config, sorting = config, config.sorting
        self.is_transformed = bool(config.transforms or sorting)
        self.kernel_table = build_plugin_table(config.kernels)
        # Two blocks may depend on each other, so only the largest is integrated out.
        blocks = filter(None, (kernel.create_latent_block() for kernel in config.kernels))
        self._latent_blocks = sorted(blocks, key=lambda block: -block.members.size)[:1]
        self.latent_table = build_plugin_table(self._latent_blocks)
        self.is_latent = np.zeros(self.is_integer.size, bool)
        for block in self._latent_blocks:
            self.is_latent[block.members] = True
        self.transform_table = build_plugin_table(config.transforms)
        self.sorting_table = build_plugin_table([sorting] if sorting else [])
        component_count = sorting.values.size if sorting else 0
        self.order = np.tile(np.arange(component_count), (len(self.position), 1))
        self.is_label = np.zeros(self.is_integer.size, bool)
        if sorting:
            self.is_label[sorting.labels - self.gradient.shape[1]] = True
        edges = self._prior_bin_edges if config.bin_edges is None else config.bin_edges
        self.bin_edges = np.ascontiguousarray(edges)
        self.support[:, STRIDE] = self._prior_strides if config.strides is None else config.strides
        self.pack_fields()

    def set_position(self, row: int, position: Vector) -> float:
        """Write `position` to `row`, and return its log density."""
        self.position[row] = position
        return evaluate_row(self, row)

    def to_model(self, position: Vector) -> Vector:
        """Return the model coordinates of `position`, with any components in sorted order."""
        self.position[SCRATCH_ROW] = position
        self.order[SCRATCH_ROW] = np.arange(self.order.shape[1])
        write_model_position(self, SCRATCH_ROW)
        return self.model_position.copy()

    def from_model(self, model_position: Vector, row: int | None = None) -> Vector:
        """Return the sampler position of `model_position`, and draw the order of `row` if given."""
        position = model_position.copy()
        if sorting := self.config.sorting:
            keys = sorting.weights @ position[sorting.keys]
            order = np.argsort(keys if row is None else keys - self.rng.gumbel(size=keys.size))
            position = sorting.relabelling.permute_components(position, np.argsort(order))
            self.order[SCRATCH_ROW if row is None else row] = order
        for transform in reversed(self.config.transforms):
            transform.compiled_function(transform, INVERSE, position, position)
        return position

    def set_angle_centres(self, centres: Vector, position: Vector) -> None:
        """Set `angle_centres` to `centres`, and TARGET_ROW to `position` with random 2π shifts."""
        self.angle_centres[:], self.position[TARGET_ROW] = centres, position
        if centres.size and not np.isnan(centres).any():
            offsets = self.position[TARGET_ROW, self.angles] - centres
            self.position[TARGET_ROW, self.angles] = centres + draw_turns(offsets, self.rng)
        evaluate_row(self, TARGET_ROW)

    def get_unwindowed_logp(self, row: int) -> float:
        """Return the log density of `row` without the angle windows."""
        logp = float(self.logp[row])
        if self.angles.size:
            offsets = (self.position[row, self.angles] - self.angle_centres).tolist()
            logp -= sum(compute_log_window(x)[0] for x in offsets if not np.isnan(x))
        return logp

    def get_model_point(self, row: int) -> tuple[Vector, float]:
        """Return the model position of `row`, valid until the next evaluation, and its logp."""
        if not self.is_transformed:
            return self.position[row], self.get_unwindowed_logp(row)
        log_jacobian = write_model_position(self, row)
        return self.model_position, self.get_unwindowed_logp(row) - log_jacobian


@jit_function
def write_model_position(state: State, row: int) -> float:
    """Write `state.model_position` for `row`; return the log Jacobian plus log sorting window."""
    position, model, total = state.position[row], state.model_position, 0.0
    for i in range(model.size):
        model[i] = position[i]
    for index in range(len(state.transform_table)):
        total += evaluate_plugin(state.transform_table, index, (FORWARD, model, model))
    for index in range(len(state.sorting_table)):
        total += evaluate_plugin(state.sorting_table, index, (FORWARD, state.order[row], model))
    return total


@jit_helper
def count_evaluations(state: State, count: int) -> None:
    """Add `count` evaluations to the counters, and handle signals about once a millisecond."""
    state.counters[EVAL_COUNT] += count
    state.counters[EVALS_SINCE_SIGNAL_CHECK] += count
    if state.counters[EVALS_SINCE_SIGNAL_CHECK] >= state.evals_per_millisecond:
        state.counters[EVALS_SINCE_SIGNAL_CHECK] = 0
        handle_signals()


@jit_function
def evaluate_row(state: State, row: int) -> float:
    """Update and return the log density of `row`, and update its gradient.

    A non-finite log density is stored as -inf. A non-finite gradient entry is stored as 0, since
    the Metropolis test keeps HMC exact under any force.
    """
    count_evaluations(state, ONE)
    position, gradient = state.position[row], state.gradient[row]
    log_jacobian = write_model_position(state, row) if state.is_transformed else 0.0
    model = state.model_position if state.is_transformed else position
    logp = call_with_fallback(np.nan, state.logp_function, (model, gradient, state.memory))
    if logp == np.inf:  # an impossible discrete value, for which the model was not evaluated
        state.counters[EVAL_COUNT] -= position.size > gradient.size
    logp += log_jacobian
    if not np.isfinite(logp):
        state.logp[row] = -np.inf
        return -np.inf
    if state.has_gradient:
        for index in range(len(state.sorting_table)):
            evaluate_plugin(state.sorting_table, index, (PULL_BACK, state.order[row], gradient))
        for index in range(len(state.transform_table) - 1, -1, -1):
            evaluate_plugin(state.transform_table, index, (PULL_BACK, model, gradient))
        total = 0.0
        for i in range(gradient.size):
            total += gradient[i]
        if not np.isfinite(total):
            state.counters[NONFINITE_GRADIENT_COUNT] += 1
            for i in range(gradient.size):
                gradient[i] = gradient[i] if np.isfinite(gradient[i]) else 0.0
    for j in range(state.angles.size):
        if not np.isnan(state.angle_centres[j]):
            offset = position[state.angles[j]] - state.angle_centres[j]
            log_window, derivative = compute_log_window(offset)
            logp += log_window
            gradient[state.angles[j]] += derivative * state.has_gradient
    state.logp[row] = logp
    return logp


@jit_helper
def copy_row(state: State, source: int, destination: int) -> None:
    """Copy the position, gradient, order and log density from row `source` to `destination`."""
    position, gradient = state.position, state.gradient
    for i in range(position.shape[1]):
        position[destination, i] = position[source, i]
    for i in range(gradient.shape[1]):
        gradient[destination, i] = gradient[source, i]
    for i in range(state.order.shape[1]):
        state.order[destination, i] = state.order[source, i]
    state.logp[destination] = state.logp[source]


@jit_helper
def shuffle_order(state: State, row: int) -> None:
    """Set `state.order[row]` to a uniformly random permutation."""
    order = state.order
    for i in range(order.shape[1] - 1, 0, -1):
        j = int(state.rng.random() * (i + 1))
        order[row, i], order[row, j] = order[row, j], order[row, i]


@jit_helper
def compute_acceptance(log_ratio: float) -> float:
    """Return the acceptance probability min(1, exp(`log_ratio`)), or 0 if `log_ratio` is NaN."""
    if log_ratio >= 0:
        return 1.0
    return np.exp(log_ratio) if log_ratio < 0 else 0.0


@jit_helper
def apply_metropolis_test(state: State, row: int, log_ratio: float) -> bool:
    """Copy PROPOSAL_ROW to `row` with probability min(1, exp(`log_ratio`)); return True if so."""
    is_accepted = state.rng.random() < compute_acceptance(log_ratio)
    if is_accepted:
        copy_row(state, PROPOSAL_ROW, row)
    return is_accepted
