"""The state, settings and cost model that every stage of warm-up uses."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_vb.adaptation.histograms import fit_histograms
from pymc_vb.adaptation.metric import fit_metric, parse_fixed_metric
from pymc_vb.adaptation.settings import Settings
from pymc_vb.adaptation.step_size import GAIN, StepSizeAdapter
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.components import Component, Mixture
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.hamiltonian import TrajectoryBuffer
from pymc_vb.core.kernel import Kernel
from pymc_vb.core.metric import OPERATION_COST, FactorProblem, Metric
from pymc_vb.core.state import EVAL_COUNT, SCRATCH_ROW, State
from pymc_vb.core.structure import ModelStructure
from pymc_vb.core.target import Prior, Target
from pymc_vb.core.units import estimate_units
from pymc_vb.kernels import KERNELS

REFINEMENTS = 10  # halvings of the step size, a total factor of 1,024
MAX_STEPS = 1024  # in a trajectory, as in NUTS

_MAX_RANKS = {"diagonal": 0, "low_rank": 32}  # for each value of the `metric` option
_HMC_ACCEPTANCE = 0.8  # Stan's default
_RANDOM_WALK_ACCEPTANCE = 0.3  # between the optima in one and in many dimensions
_INITIAL_STEP_SIZE = 0.25  # as in PyMC's NUTS
_STABILITY_LIMIT = 2.0  # the largest stable leapfrog step, times the frequency
_MAX_STEP_SIZE = 1e100  # keeps a random walk's step finite
_DRIVER_COST = 0.15  # microseconds of fixed overhead in each evaluation
_OPERATIONS_PER_COORDINATE = 10  # multiply-adds of the driver, for a continuous coordinate
_OPERATIONS_PER_SWEPT = 60  # multiply-adds of the driver, for a coordinate in a sweep plan


def build_all_kernels(
    structure: ModelStructure, samples: Matrix | None, previous: Sequence[Kernel] = ()
) -> tuple[Kernel, ...]:
    """Return the kernels of every type in KERNELS, reusing the tuned kernels in `previous`."""
    kernels: list[Kernel] = []
    for kind in KERNELS:
        tuned = [kernel for kernel in previous if kernel.is_tuned and type(kernel) is kind]
        kernels += tuned or kind.build_kernels(structure, samples)
    return tuple(kernels)


class WarmupContext:
    """A sampler state with its settings.

    `effort` scales the length of warm-up. `is_conditioned` is true if other steps change the
    density between draws.
    """

    def __init__(
        self,
        target: Target,
        settings: Settings,
        prior: Prior,
        rng: np.random.Generator,
        effort: float = 1.0,
        is_conditioned: bool = False,
    ) -> None:
        self.target, self.settings, self.prior, self.rng = target, settings, prior, rng
        self.effort, self.is_conditioned = effort, is_conditioned
        self.structure, self.dimension = target.structure, target.structure.n_continuous
        support = prior.get_proposal_range(self.structure.has_exact_support)
        self.state = State(target, rng, support, settings.max_rung_count)
        #: The configuration before any fit, in the model's own coordinates.
        self.initial_config = SamplerConfig(build_all_kernels(self.structure, None))
        self.state.set_config(self.initial_config)
        self.replica_count = 1
        self.empty_buffer = TrajectoryBuffer(self.state)
        self.fixed_metric = parse_fixed_metric(settings.metric, self.dimension)
        default_accept = _HMC_ACCEPTANCE if target.has_gradient else _RANDOM_WALK_ACCEPTANCE
        self.target_accept = settings.target_accept or default_accept

    def clone_context(self) -> "WarmupContext":
        """Return a context with the same settings, and a new state and generator."""
        rng = np.random.default_rng(0)
        return WarmupContext(
            self.target, self.settings, self.prior, rng, self.effort, self.is_conditioned
        )

    def reset_seed(self, seed: np.random.SeedSequence) -> None:
        """Reseed `rng`, which `state` shares, from `seed`."""
        self.rng.bit_generator.state = np.random.PCG64(seed).state

    def draw_entropy(self) -> int:
        """Return an integer seed drawn from `rng`."""
        return int(self.rng.integers(2**62))

    @property
    def evals(self) -> int:
        """The cumulative number of density evaluations by `state`."""
        return int(self.state.counters[EVAL_COUNT])

    @property
    def kernel_evals(self) -> int:
        """The density evaluations of the current kernels in one local move."""
        return sum(kernel.evaluation_count for kernel in self.state.config.kernels)

    def add_eval_count(self, count: int) -> None:
        """Add `count` evaluations made by another `State` to this state's EVAL_COUNT."""
        self.state.counters[EVAL_COUNT] += count

    def evaluate_density(self, position: Vector) -> tuple[float, Vector]:
        """Return the log density at `position`, and a view of its gradient in SCRATCH_ROW."""
        return self.state.set_position(SCRATCH_ROW, position), self.state.gradient[SCRATCH_ROW]

    def estimate_units(self, position: Vector) -> Vector:
        """Return the scale of each continuous coordinate, from the curvature at `position`."""
        return estimate_units(self.target, self.prior, self.evaluate_density, position)

    def estimate_eval_cost(self, component: Component | None = None) -> float:
        """Return the microseconds per evaluation, including transforms and `component`'s metric."""
        factor = component.metric.factor if component else None
        count = factor.operation_count if factor else 0
        count += sum(transform.operation_count for transform in self.state.config.transforms)
        count += _OPERATIONS_PER_COORDINATE * self.dimension
        count += _OPERATIONS_PER_SWEPT * self.structure.n_swept * bool(self.structure.term_count)
        return self.target.cost + _DRIVER_COST + OPERATION_COST * count

    def fit_metric(
        self,
        positions: Matrix,
        gradients: Matrix | None,
        previous: Metric,
        kind: str,
        budget: float,
    ) -> Metric:
        """Return a metric of type `kind` fitted to `positions`, in about `budget` microseconds."""
        cost = self.estimate_eval_cost()
        problem = FactorProblem(self.structure, positions, gradients, cost, budget, kind == "dense")
        return fit_metric(problem, previous.scale, kind == "diagonal")

    def create_component(
        self, position: Vector, metric: Metric | None = None, step_size: float = _INITIAL_STEP_SIZE
    ) -> Component:
        """Return an untuned component at `position`, by default with the local units as metric."""
        metric = metric or Metric(self.estimate_units(position))
        centre, values = np.split(position.copy(), [self.dimension])
        histograms = fit_histograms(values[None], self.state)
        return self.apply_user_settings(
            Component(centre, metric, histograms, step=step_size, gain=GAIN)
        )

    def apply_user_settings(self, component: Component) -> Component:
        """Return `component` with any metric, path length and step size fixed in `settings`."""
        settings, metric = self.settings, self.fixed_metric
        if metric is None:
            metric = component.metric.limit_rank(_MAX_RANKS.get(settings.metric, self.dimension))
        component = replace(component, metric=metric, path=settings.path_length or component.path)
        if settings.step_size is not None:
            component.step, component.gain = settings.step_size, 0.0
            component.frequency = min(component.frequency, _STABILITY_LIMIT / settings.step_size)
        return component

    def create_mixture(
        self, components: Sequence[Component], n_reference: int = 0, max_steps: int = MAX_STEPS
    ) -> Mixture:
        """Return a `Mixture` of `components`, whose first `n_reference` form the reference."""
        if self.settings.path_length and self.settings.step_size:
            max_steps = 2 * int(self.settings.path_length / self.settings.step_size + 1)
        return Mixture(components, n_reference, max_steps)

    def create_adapter(self, mixture: Mixture, max_sizes: Vector | None = None) -> StepSizeAdapter:
        """Return a step size adapter for `mixture`, limited to `max_sizes` or a default maximum."""
        if max_sizes is None:
            limit = _STABILITY_LIMIT if self.target.has_gradient else _MAX_STEP_SIZE
            max_sizes = limit / mixture.frequency
        return StepSizeAdapter(mixture, self.target_accept, max_sizes)
