"""The joint distribution of a step's series, as a random variable with one output per series."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.transforms import IntervalTransform
from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph, Op, Variable, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.tensor.random.op import RandomVariable

from pymc_vb.processes.internals import (
    cleanup_ir_rewrites_db,
    default_transform_dispatcher,
    logprob_dispatcher,
)
from pymc_vb.processes.paths import build_paths, simulate_paths
from pymc_vb.processes.step import Draw, Step
from pymc_vb.processes.substitution import Bindings, substitute_variables


class MarkovProcessRV(SymbolicRandomVariable):
    """Simulates the series of `step.draws`. Its inputs are the bindings of `step.arguments`."""

    name = "markov_process"
    _print_name = ("MarkovProcess", "\\operatorname{MarkovProcess}")

    def __init__(self, *args: Any, step: Step, **kwargs: Any) -> None:
        self.step = step
        super().__init__(*args, **kwargs)

    def bind_arguments(self, inputs: Sequence[Variable]) -> Bindings:
        """Return a dict from each of `step.arguments` to the corresponding entry of `inputs`."""
        return dict(zip(self.step.arguments, inputs, strict=True))


def get_draw(rv: Variable) -> Draw | None:
    """Return the `Draw` whose series is `rv`, or None unless `rv` is a `MarkovProcessRV` output."""
    op = rv.owner.op if rv.owner else None
    return op.step.draws[rv.index] if isinstance(op, MarkovProcessRV) else None


def create_joint_series(step: Step, bindings: Bindings) -> list[Variable]:
    """Return a random variable for the series of each draw in `step`."""
    inner = {argument: bindings[argument].type() for argument in step.arguments}
    series, generators = simulate_paths(step, inner, [draw.value for draw in step.draws])
    op = MarkovProcessRV(
        list(inner.values()), [*series, *generators.values()], step=step, ndim_supp=0
    )
    return op.make_node(*(bindings[argument] for argument in inner)).outputs[: len(series)]


def create_conditional_series(step: Step, draw: Draw, vectorised: Bindings) -> Variable:
    """Return a random variable for the series of `draw`, given the series in `vectorised`."""
    if isinstance(draw.rv.owner.op, RandomVariable):
        size = draw.value.type.shape[: draw.value.ndim - draw.rv.owner.op.ndim_supp]
        return _vectorise_distribution(draw, vectorised, (vectorised[step.length], *size))
    used = step.find_dependencies([draw.rv])
    arguments = [step.length, *(variable for variable in vectorised if variable in used)]
    return create_joint_series(Step(step.length, arguments, [draw]), vectorised)[0]


def _vectorise_distribution(draw: Draw, vectorised: Bindings, size: Any) -> Variable:
    rng, _, *parameters = draw.rv.owner.inputs
    node = draw.rv.owner.op.make_node(rng, size, *substitute_variables(parameters, vectorised))
    return node.outputs[1]


@logprob_dispatcher.register(MarkovProcessRV)
def _build_logps(
    op: MarkovProcessRV, values: Sequence[Variable], *inputs: Variable, **_: Any
) -> list[Variable]:
    """Return the log density of each series in `values` at each time, given the earlier draws."""
    draws = op.step.draws
    if len(values) != len(draws):
        raise ValueError(
            f"The series {[draw.name for draw in draws]} of a MarkovProcess have a joint density, "
            "so each of them needs a value."
        )
    series = dict(zip(draws, values, strict=True))
    _, vectorised = build_paths(op.step, op.bind_arguments(inputs), series)
    return [
        pm.logp(_vectorise_distribution(draw, vectorised, None), value)
        if isinstance(draw.rv.owner.op, RandomVariable)
        else substitute_variables([draw.build_logp()], vectorised | {draw.value: value})[0]
        for draw, value in series.items()
    ]


@default_transform_dispatcher.register(MarkovProcessRV)
def _get_default_transform(op: MarkovProcessRV, rv: Variable) -> Any:
    draw = op.step.draws[rv.index]
    return adapt_transform(rv, default_transform_dispatcher(draw.rv.owner.op, draw.rv))


def adapt_transform(rv: Variable, transform: Any) -> Any:
    """Return a draw's `transform` for its series `rv`, or None if a bound depends on the path."""
    if not isinstance(transform, IntervalTransform):
        return transform
    op = rv.owner.op
    bounds = transform.args_fn(*op.step.draws[rv.index].rv.owner.inputs)
    used = op.step.find_dependencies([bound for bound in bounds if isinstance(bound, Variable)])
    if used & {*op.step.states.values(), *(draw.value for draw in op.step.draws)}:
        return None
    return IntervalTransform(partial(_bind_bounds, op, bounds))


def _bind_bounds(op: MarkovProcessRV, bounds: Sequence[Any], *inputs: Variable) -> list[Any]:
    bindings = op.bind_arguments(inputs)
    return [
        substitute_variables([bound], bindings)[0] if isinstance(bound, Variable) else bound
        for bound in bounds
    ]


class PairedObservation(Op):
    """The observed series that belongs to a latent series of the same `MarkovProcessRV`.

    The output is the process's output `index` if `latent` is simulated, as in a prior draw, and
    `data` if `latent` is given, as by a posterior draw. So a compartment that depends on both
    series is consistent, whereas PyMC would pair posterior draws with newly simulated data.
    """

    __props__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index

    def make_node(self, data: Variable, latent: Variable) -> Apply:
        output = pt.tensor(dtype=data.dtype, shape=(None,) * data.ndim)
        return Apply(self, [data, latent], [output])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = inputs[0].copy()

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [False]]


@node_rewriter([PairedObservation])
def _resolve_observation(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    data, latent = node.inputs
    return [latent.owner.outputs[node.op.index] if get_draw(latent) else data]


cleanup_ir_rewrites_db.register("vb_resolve_observation", _resolve_observation, "cleanup")
optdb.register(  # before any rewrite inlines the process
    "vb_resolve_observation", in2out(_resolve_observation), "fast_run", "fast_compile", position=-10
)
