"""The compiled density that every step method shares."""

import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, graph_inputs
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.state import NONFINITE_GRADIENT_COUNT, TARGET_ROW, State
from pymc_vb.core.target import Prior, Target
from pymc_vb.density.compiled_functions import CompiledFunctions, Shapes, is_input
from pymc_vb.density.dependence import Trace
from pymc_vb.density.digest import compute_model_digest, hash_graph, hash_value
from pymc_vb.density.latent_blocks.block import Factors, IntegratedBlock
from pymc_vb.density.latent_blocks.selection import MarginalModel
from pymc_vb.density.layout import Layout, Point, is_continuous
from pymc_vb.density.parameter_checks import add_elementwise_checks
from pymc_vb.density.prior import PriorSampler, find_swept_bounds
from pymc_vb.density.propriety import ProprietyChecks
from pymc_vb.density.pytensor_internals import runs_in_python
from pymc_vb.density.relabelling import find_relabelling
from pymc_vb.density.relaxation import can_relax
from pymc_vb.density.structure import TermStructure
from pymc_vb.density.structure_fields import build_structure_fields, find_count_arrays
from pymc_vb.density.sweep_selection import find_angles_to_sweep, find_variables_to_sweep
from pymc_vb.density.unit_modes import find_multimodal_units
from pymc_vb.density.validation import ReferenceDensity, find_term_mismatch
from pymc_vb.density.variables import (
    find_circular_variables,
    get_logp_factors,
)

_CACHE_SIZE = 8  # compiled variants; one shape of data needs up to two
_PRIOR_DRAW_COUNT = 64  # enough for approximate quantiles
_NEAR_POINT_COUNT = 4  # trial points near the initial point

# Values of `Density.fallback_level`, in the order that failed validations reach them.
OPTIMISED, NO_REWRITES, NO_STRUCTURE = range(3)


class Density:
    """A model's log density in the variables that one step owns, given all other variables.

    Attributes
    ----------
    target : Target
        The compiled functions that the kernels call.
    layout : Layout
        The map between points and positions.
    prior : Prior
        The initial point, and draws from the prior.
    propriety_checks : ProprietyChecks
        The checks for an improper posterior.
    others : list of Variable
        The value variables that other steps own.
    data_digest : str
        A digest of the model's data, which `reload_data` updates.
    model_digest : int
        Identifies the graph and the data in any process.
    fallback_level : int
        The optimisations that `validate_logp` has disabled.
    """

    target: Target
    layout: Layout
    prior: Prior

    def __init__(
        self,
        model: pm.Model,
        variables: Sequence[Variable],
        gradient: bool = True,
        structured: bool = False,
        marginal: bool = False,
        should_load: bool = True,
    ) -> None:
        """Compile the density of `variables`, or defer to `reload_data` unless `should_load`.

        If `marginal`, latent blocks are integrated out, and `build_point` draws them.
        """
        self.model, self.variables = model, list(variables)
        self._needs_gradient, self._is_structured = gradient, structured
        self._is_marginal = marginal
        self.others = [value for value in model.value_vars if value not in self.variables]
        factors = get_logp_factors(model)
        self._factors = dict(zip(model.basic_RVs + model.potentials, factors, strict=True))
        self._shared = [v for v in graph_inputs(factors) if isinstance(v, SharedVariable)]
        if any(isinstance(shared.type, RandomType) for shared in self._shared):
            raise ValueError(
                "The model's log density is random, as it is with pm.Minibatch or pm.Simulator, "
                "so no Metropolis test can sample it exactly. Pass the full data in place of a "
                "minibatch, or use pm.fit (minibatches) or pm.sample_smc (simulators)."
            )
        # The length of a free variable may be shared data that its log density does not read.
        self._shared += [
            v
            for v in graph_inputs(model.free_RVs)
            if isinstance(v, SharedVariable) and not isinstance(v.type, RandomType)
        ]
        self._prior_sampler = PriorSampler(model)
        self._reference, self.fallback_level = ReferenceDensity(model, factors), OPTIMISED
        self.data_digest: str | None = None
        self._compiled: dict[str, CompiledFunctions] = {}
        if should_load:
            self.reload_data()

    def has_python_op(self) -> bool:
        """Return whether an Op outside any inner graph runs in Python, without compiling."""
        return any(runs_in_python(node.op) for node in toposort(list(self._factors.values())))

    def reload_data(self) -> None:
        """Read the model's data, and recompile if their shapes or the term structure changed."""
        data = {shared: shared.get_value(borrow=True) for shared in self._shared}
        digest = hash_value(list(data.values()))
        if digest == self.data_digest:
            return
        points = self._prior_sampler.draw_points(_PRIOR_DRAW_COUNT, 0)
        origin = self.model.initial_point(0)
        shapes = {name: value.shape for name, value in origin.items()}
        data_shapes = [shapes, *(v.shape if is_input(v) else hash_value(v) for v in data.values())]
        self._data_shapes, self._swept, self._absorbing_zeros = data_shapes, set[str](), False
        self._sampled_factors: Factors = self._factors
        self._sampled, self._latent_blocks = self.variables, list[IntegratedBlock]()
        structure = None
        if self._is_structured and self.fallback_level < NO_STRUCTURE:
            given = {v: Trace.from_variable(v.name, shapes[v.name]) for v in self.model.value_vars}
            given |= {shared: Trace.from_value(value) for shared, value in data.items()}
            if self._is_marginal and self.fallback_level == OPTIMISED and not self.has_python_op():
                self._integrate_latent_blocks(given)
            structure = self._build_structure(given)

        self._update_target(structure, shapes, data, points, origin)
        # The checks below evaluate the density, and a Python Op may be expensive.
        if not self.target.calls_python:
            with np.errstate(all="ignore"):
                if self.target.has_gradient and self._adjust_options(structure, points, origin):
                    structure = structure and self._build_structure(given)
                    self._update_target(structure, shapes, data, points, origin)
                if structure:
                    self.condition_on(origin)
                    trials = self._get_trial_points()
                    self._structure_fields["relabelling"] = find_relabelling(
                        self.model, self.layout, self.prior.support, trials, self.compute_logp
                    )
                    self._link_target()
        self.data_digest, self._validated = digest, set[str]()
        self.model_digest = compute_model_digest(list(self._factors.values()))
        self.validate_logp(origin, [self.prior.origin])

    def _integrate_latent_blocks(self, given: dict[Variable, Trace]) -> None:
        marginal = MarginalModel(self.model, self._factors, self.variables, given)
        self._sampled, self._sampled_factors = list(marginal.sizes), marginal.factors
        self._latent_blocks = marginal.blocks
        if marginal.blocks:  # indices that depend on the data are constants of the graph
            names = {shared: str(index) for index, shared in enumerate(self._shared)}
            self._data_shapes.append(hash_graph(list(marginal.factors.values()), names))

    def _build_structure(self, given: dict[Variable, Trace]) -> TermStructure:
        """Return the terms traced from `given`, with each swept angle restricted to [−π, π]."""
        for angle in find_circular_variables(self.model, self._sampled):
            if angle.name in self._swept:
                is_inside = abs(pt.as_tensor(angle, allow_xtensor_conversion=True)) <= np.pi
                window = pt.where(is_inside, 0.0, -np.inf)
                self._sampled_factors = {**self._sampled_factors, angle: window}
        discrete = [v for v in self._sampled if self.model.check_bounds and not is_continuous(v)]
        pairs = self._sampled_factors.items()
        return TermStructure({rv: add_elementwise_checks(f, discrete) for rv, f in pairs}, given)

    def build_point(
        self, point: Point, position: Vector, logp: float, rng: np.random.Generator
    ) -> tuple[Point, float]:
        """Return `point` at `position` with a draw of any latent blocks, and its log density.

        `logp` is the log density of `position`, in which those blocks are integrated out.
        """
        updated = self.layout.update_point(point, position)
        if not self._latent_blocks or logp == -np.inf:
            return updated, logp
        values, conditional_logp = self._functions.draw_latent_values(position, rng)
        return updated | values, logp + conditional_logp

    def reset_fallback(self) -> None:
        """Re-enable all optimisations, so that `reload_data` behaves as on a new `Density`."""
        self.fallback_level, self.data_digest = OPTIMISED, None

    def validate_logp(self, point: Point, positions: Sequence[Vector]) -> bool:
        """Return whether the log density and sweep terms match PyMC's density at `positions`.

        `point` gives the other steps' variables. On a mismatch this compiles again at the next
        `fallback_level`, which invalidates `target`, `layout` and every chain that uses them.
        """
        self.condition_on(point)
        # A call of a Python Op may be expensive. `NO_STRUCTURE` is the last fallback level.
        if self.target.calls_python or self.fallback_level == NO_STRUCTURE:
            return True
        with np.errstate(all="ignore"):
            mismatch = self._find_mismatch(point, positions)
        if mismatch is None:
            return True
        self.fallback_level += 1
        if self.fallback_level == NO_REWRITES:
            logging.getLogger("pymc").warning(
                f"pymc_vb found that {mismatch}. It will sample the log density without its own "
                "optimisations, which may be slower. Please report this model as a bug."
            )
        self.data_digest = None
        self.reload_data()
        self.condition_on(point)
        return False

    def _find_mismatch(self, point: Point, positions: Sequence[Vector]) -> str | None:
        for position in positions if self.fallback_level == OPTIMISED else ():
            logp, rng = self.compute_logp(position), np.random.default_rng(0)
            updated, logp = self.build_point(point, position, logp, rng)
            if (key := hash_value(updated)) not in self._validated:
                if mismatch := self._reference.find_mismatch(updated, logp):
                    return mismatch
                self._validated.add(key)
        mismatches = (
            find_term_mismatch(self.target, self.compute_logp, *p) for p in pairwise(positions)
        )
        return next(filter(None, mismatches), None)

    def _update_target(
        self,
        structure: TermStructure | None,
        shapes: Shapes,
        data: dict[Variable, Any],
        points: list[Point],
        origin: Point,
    ) -> None:
        """Update the layout, compiled functions and prior for `structure`, `shapes` and `data`."""
        model, circular = self.model, find_circular_variables(self.model, self._sampled)
        layout = Layout(self._sampled, shapes, self._swept, circular)
        self._structure_fields = build_structure_fields(model, self._sampled, layout, structure)
        has_terms = self._structure_fields["term_count"] > 0
        counts = find_count_arrays(model, self._sampled, shapes) if structure else []
        relaxed = [v for v in counts if structure and self._can_relax(v, structure)]
        # Data values can set the shape of any intermediate array, as a boolean mask does. The
        # offsets of the terms and the lengths of the switches are compiled in.
        traced_shapes = [trace.shape for trace in structure.traces.values()] if structure else None
        compile_key = (
            self._data_shapes, set(self._swept), self._absorbing_zeros, has_terms,
            traced_shapes, self.fallback_level, [v.name for v in relaxed],
        )  # fmt: skip
        if cached := self._compiled.pop(repr(compile_key), None):
            self._functions = cached
        else:
            self._functions = CompiledFunctions(
                model, self._sampled_factors, layout, shapes, data, structure=structure,
                with_terms=has_terms, relaxed=relaxed, latent_blocks=self._latent_blocks,
                gradient=self._needs_gradient, absorbing_zeros=self._absorbing_zeros,
                rewrite=self.fallback_level == OPTIMISED,
            )  # fmt: skip
        recent = [*self._compiled.items(), (repr(compile_key), self._functions)]
        self._compiled, self.layout = dict(recent[-_CACHE_SIZE:]), self._functions.layout
        self.propriety_checks = ProprietyChecks(model, layout)
        self._functions.load_data(data)
        self._link_target()
        draws = np.array([layout.flatten_point(point) for point in points])
        support = find_swept_bounds(model, layout, origin, draws)
        self.prior = Prior(layout.flatten_point(origin), draws, support, self._draw_prior)

    def _can_relax(self, count: Variable, structure: TermStructure) -> bool:
        """Return whether `count` can be relaxed for gradient moves. An imputed value cannot."""
        rv, is_coupled = self.model.values_to_rvs[count], count.name in structure.coupled
        tied = [owner is not rv or is_coupled for owner in self._sampled_factors]
        return self._needs_gradient and can_relax(count, list(self._sampled_factors.values()), tied)

    def _link_target(self) -> None:
        """Create the attributes that refer to compiled code or memory, and cannot be pickled."""
        target = self._functions.target
        self.target = target._replace(structure=target.structure._replace(**self._structure_fields))
        self._other_views = [(value.name, self._functions.get_view(value)) for value in self.others]
        self._state = State(self.target, np.random.default_rng(0))

    def _adjust_options(
        self, structure: TermStructure | None, points: list[Point], origin: Point
    ) -> bool:
        """Enable absorbing zeros and sweeps as `points` require; return whether either changed."""
        has_nan = not self._absorbing_zeros and self._has_nan_gradient(points, self.prior.draws)
        self.condition_on(origin)

        def evaluate_logp(position: Vector) -> tuple[float, Vector]:
            return self.compute_logp(position), self._state.gradient[TARGET_ROW]

        swept = set()
        if structure:
            trials = self._get_trial_points()
            generic = next((x for x in trials if self.compute_logp(x) > -np.inf), self.prior.origin)
            # Entries may have modes for only one sign of the others, so test both signs.
            reflected, d = generic.copy(), self.layout.n_continuous
            reflected[:d] = 2 * self.prior.origin[:d] - generic[:d]
            points_in_support = [generic, reflected][: 1 + (self.compute_logp(reflected) > -np.inf)]
            angles = {v.name for v in find_circular_variables(self.model, self._sampled)}
            arguments = np.array(points_in_support), self.prior.draws, evaluate_logp
            swept = find_variables_to_sweep(structure, self.layout, *arguments) - angles
            swept |= find_angles_to_sweep(structure, self.layout, angles, generic, evaluate_logp)
            swept |= find_multimodal_units(structure, self.layout, generic, *arguments[1:])
        self._absorbing_zeros, self._swept = self._absorbing_zeros or has_nan, self._swept | swept
        return has_nan or bool(swept)

    def _get_trial_points(self) -> Matrix:
        """Return trial positions: perturbations of the initial point, then finite prior draws."""
        origin, draws, d = self.prior.origin, self.prior.draws, self.layout.n_continuous
        near = np.where(np.isfinite(draws[:_NEAR_POINT_COUNT]), draws[:_NEAR_POINT_COUNT], origin)
        near[:, :d] = origin[:d] + np.random.default_rng(0).uniform(-1, 1, (len(near), d))
        near_origin = np.concatenate([near[0, :d], origin[d:]])
        return np.vstack([near, near_origin, draws[np.isfinite(draws).all(1)]])

    def _draw_prior(self, n: int, seed: int) -> Matrix:
        points = self._prior_sampler.draw_points(n, seed)
        return np.array([self.layout.flatten_point(point) for point in points])

    def compute_logp(self, position: Vector) -> float:
        """Return the log density at `position`, without changing the state of any chain."""
        return self._state.set_position(TARGET_ROW, position)

    def condition_on(self, point: Point) -> bool:
        """Read the other steps' variables from `point`, and return whether any has changed."""
        changed = False
        for name, view in self._other_views:
            changed = changed or view.tobytes() != np.asarray(point[name], view.dtype).tobytes()
            view[...] = point[name]
        return changed

    def explain_failure(self, point: Point) -> str:
        """Return a message that names the variables with non-finite log density at `point`."""
        with np.errstate(all="ignore"):
            terms = self.model.point_logps(point, mode="FAST_COMPILE")
        names = ", ".join(repr(name) for name, logp in terms.items() if not np.isfinite(logp))
        cause = f"The log density of {names or 'the model'} is not finite"
        return (
            f"{cause} at the starting point or near it. Check that the data lie in the support of "
            "their distribution, or give `initvals`; `model.debug()` has details."
        )

    def _has_nan_gradient(self, points: list[Point], draws: Matrix) -> bool:
        """Return whether the gradient is NaN at any of `points` with at least the median logp."""
        logps, has_nan = np.empty((2, len(points)))
        for i, point in enumerate(points):
            self.condition_on(point)
            before = self._state.counters[NONFINITE_GRADIENT_COUNT]
            logps[i] = self.compute_logp(draws[i])
            has_nan[i] = self._state.counters[NONFINITE_GRADIENT_COUNT] - before
        finite = np.isfinite(logps)
        return bool(finite.any() and has_nan[logps >= np.median(logps[finite])].any())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("target", "_other_views", "_state"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._link_target()
