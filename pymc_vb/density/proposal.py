"""Compiles a user's Metropolis-Hastings proposal."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable, clone_replace, graph_inputs
from pytensor.tensor.random.type import RandomType

from pymc_vb.core.state import PROPOSAL_ROW, TARGET_ROW, State
from pymc_vb.density.cost import estimate_cost
from pymc_vb.density.density import Density
from pymc_vb.density.layout import Layout, Point
from pymc_vb.density.program import Program
from pymc_vb.density.proposal_graph import ProposalGraph
from pymc_vb.density.pytensor_internals import hash_from_pickle_dump
from pymc_vb.density.rewriting import optimise_graph
from pymc_vb.metropolis.hastings import (
    DRAW,
    INVALID_MASS_MESSAGE,
    MASS,
    PROPOSAL_SIGNATURE,
    Proposal,
    call_proposal,
)

SPACES = ("natural", "unconstrained")


def check_proposal(proposal: Any, mass: Any, space: Any) -> None:
    """Raise if `proposal`, `mass` or `space` fails a check that is independent of the model."""
    if not callable(proposal) or isinstance(proposal, Variable):
        raise TypeError(
            "proposal must be a function from the current value to a PyMC distribution, as in "
            f"`lambda x: pm.Normal.dist(x, 1)`, not {proposal!r}."
        )
    if not (mass is None or callable(mass) or (isinstance(mass, Real) and 0 <= float(mass) <= 1)):
        raise ValueError(f"mass must be a number in [0, 1], or a function of x, not {mass!r}.")
    if space not in SPACES:
        raise ValueError(f"space must be one of {SPACES}, not {space!r}.")


class CompiledProposal:
    """A proposal over the positions of `density`. The kernels call `packed`.

    A `standalone` proposal, which has no random-walk component, must be valid on the whole support.
    """

    def __init__(
        self,
        density: Density,
        proposal: Callable[..., Any],
        mass: Any,
        space: str,
        standalone: bool,
    ) -> None:
        self._density, self._proposal, self._space, self._standalone = (
            density,
            proposal,
            space,
            standalone,
        )
        self._mass = mass if callable(mass) else np.float64(1 if mass is None else mass)
        self._data: list[Any] = []
        self._fingerprint: tuple[Layout, str] | None = None
        self.rebuild_if_stale()

    def rebuild_if_stale(self) -> None:
        """Recompile the proposal if the model's shapes or the data that it reads have changed."""
        self._density.reload_data()
        if self._fingerprint != self._compute_fingerprint():
            point = self._density.model.initial_point(0)
            constrained = self._build_program({name: value.shape for name, value in point.items()})
            self._compile_program()
            self._validate_at_prior_draws(point, constrained)
            self._fingerprint = self._compute_fingerprint()

    def set_conditioning_values(self, point: Point) -> None:
        """Copy the values of other steps' variables from `point`."""
        for name, view in self._other_views:
            view[...] = point[name]

    def _compute_fingerprint(self) -> tuple[Layout, str]:
        """Return the density's layout, which is replaced if a shape changes, and a data digest."""
        data = [shared.get_value(borrow=True) for shared in self._data]
        return self._density.layout, hash_from_pickle_dump(data)

    def _build_program(self, shapes: dict[str, tuple[int, ...]]) -> bool:
        """Generate the program for `shapes`; return whether draws must satisfy a constraint."""
        density, program = self._density, Program()
        origin, destination = (
            {value: pt.tensor(dtype=value.dtype, shape=shapes[value.name]) for value in values}
            for values in (density.model.value_vars, density.variables)
        )
        graph = ProposalGraph(
            density.model, self._proposal, self._space == "natural", origin, destination
        )
        slices = {block.name: block.index_slice for block in density.layout.blocks}
        names = {v: program.declare_input(v) for v in (*origin.values(), *destination.values())}

        costs: list[float] = []

        def write_load(placeholders: dict[Variable, Variable], position: str) -> None:
            for value in density.variables:
                start, stop = slices[value.name].start, slices[value.name].stop
                program.write_lines(
                    f"flat = {names[placeholders[value]]}.flat",
                    f"for i in range({stop - start}): flat[i] = {position}[{start} + i]",
                )

        def write_call(*outputs: Variable) -> list[str]:
            rngs = {v: v.type() for v in graph_inputs(outputs) if isinstance(v.type, RandomType)}
            optimised = optimise_graph([*names, *rngs.values()], clone_replace(list(outputs), rngs))
            costs.append(estimate_cost(optimised))
            return program.write_graph_call(optimised)

        write_load(origin, "origin")
        with program.write_if_block(f"request == {MASS}"):
            program.write_lines(f"return {write_call(graph.build_mass(self._mass))[0]}.item()")
        with program.write_if_block(f"request == {DRAW}"):
            is_in_range, values = graph.build_draw()
            flat = [values[name].ravel().astype("float64") for name in slices]
            is_in_range, drawn = write_call(is_in_range, pt.concatenate(flat))
            program.write_lines(
                "for i in range(destination.size):",
                f"    destination[i] = {drawn}[i]",
                "    if not np.isfinite(destination[i]): return -np.inf",
                f"return 0.0 if {is_in_range}.item() else -np.inf",
            )
        write_load(destination, "destination")
        program.write_lines(f"return {write_call(graph.build_log_density())[0]}.item()")
        program.allocate_memory()
        self._program, self._data = program, list(graph.data)
        self._cost = 0.3 + 2 * sum(costs) - costs[1]  # one draw; mass and density both ways
        self._others = {value.name: origin[value] for value in density.others}
        return graph.is_constrained

    def _compile_program(self) -> None:
        program = self._program
        function = program.compile_source(
            "request, origin, destination, rng, memory", PROPOSAL_SIGNATURE
        )
        self.packed = Proposal(function, program.memory, self._cost)
        self._other_views = [(name, program.get_view(v)) for name, v in self._others.items()]

    def _validate_at_prior_draws(self, point: Point, constrained: bool) -> None:
        """Raise if the proposal is invalid at the initial `point` or at a draw from the prior."""
        density = self._density
        state = State(density.target, np.random.default_rng(0))
        self.set_conditioning_values(point)
        is_valid_draw = []
        for position in (density.layout.flatten_point(point), *density.prior.draws):
            if not np.isfinite(position).all():
                continue
            state.position[TARGET_ROW] = position
            mass = call_proposal(state, self.packed, MASS, TARGET_ROW, TARGET_ROW)
            if 0 <= mass <= 1:
                is_valid_draw.append(
                    call_proposal(state, self.packed, DRAW, TARGET_ROW, PROPOSAL_ROW) == 0
                )
            elif (self._standalone or mass != -np.inf) and self._is_in_support(point, position):
                raise ValueError(
                    f"The proposal's parameters are invalid at some {self._space} values that the "
                    "model allows, so the chain could never reach them. Make it valid for every x, "
                    "check `space`, or use UMIDMetropolis, whose random walk reaches them."
                    if mass == -np.inf
                    else f"mass is {mass:g} at a value that the model allows. "
                    f"{INVALID_MASS_MESSAGE}"
                )
        if constrained and is_valid_draw and not any(is_valid_draw):
            raise ValueError(
                "The proposal's draws never meet the variable's constraint, such as a sum of one. "
                "Use a distribution with that constraint, or space='unconstrained'."
            )

    def _is_in_support(self, point: Point, position: np.ndarray) -> bool:
        self._density.condition_on(point)
        return self._density.compute_logp(position) > -np.inf

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("packed", "_other_views")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._compile_program()
