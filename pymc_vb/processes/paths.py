"""Paths built from the graph of one step: vectorised given the draws, or simulated in a loop."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import collect_default_updates
from pytensor.compile.ops import ViewOp
from pytensor.graph import Variable
from pytensor.graph.basic import equal_computations
from pytensor.tensor.basic import Join

from pymc_vb.processes.step import Draw, Step
from pymc_vb.processes.substitution import (
    Bindings,
    broadcast_batch,
    is_batched,
    substitute_variables,
)


def build_paths(
    step: Step, bindings: Bindings, series: dict[Draw, Variable]
) -> tuple[dict[str, Variable], Bindings]:
    """Return each compartment after every step given the draws' `series`, and vectorised bindings.

    The bindings map a state to its value before every step, and a draw's value to its series.
    A compartment needs a loop only if it is neither a function of the draws and of other
    compartments, nor a cumulative sum, nor a queue of lagged values.
    """
    vectorised = bindings | {draw.value: clip_categories(draw, x) for draw, x in series.items()}
    paths: dict[str, Variable] = {}
    while pending := {name: state for name, state in step.states.items() if name not in paths}:

        def vectorise_term(term: Variable) -> Variable | None:
            if not step.find_dependencies([term]).isdisjoint(pending.values()):
                return None
            (result,) = substitute_variables([term], vectorised)
            return broadcast_batch(result, term, bindings[step.length])

        found = {}
        for name, state in pending.items():
            for build_path in (_build_function_path, _build_total_path, _build_lag_path):
                path = build_path(step.updates[name], state, bindings[state], vectorise_term)
                if path is not None:
                    found[name] = path.astype(state.dtype)
                    break
        if not found:
            updates = {state: step.updates[name] for name, state in pending.items()}
            found = dict(zip(pending, _build_loop(step, vectorised, updates, []), strict=True))
        for name, path in found.items():
            paths[name] = path
            vectorised[pending[name]] = prepend_initial(bindings[pending[name]], path)
    return {name: paths[name] for name in step.states}, vectorised


def clip_categories(draw: Draw, series: Variable) -> Variable:
    """Return `series` clipped to the categories of `draw`, so that it is always a valid index."""
    count = draw.category_count
    return series if count is None else pt.clip(series, 0, count - 1)


def prepend_initial(initial: Variable, path: Variable) -> Variable:
    """Return the value before each step, from `initial` and the `path` of values after each."""
    return pt.concatenate([initial[None], path[:-1]])


type _Vectoriser = Callable[[Variable], Variable | None]


def _build_function_path(
    update: Variable, state: Variable, initial: Variable, vectorise_term: _Vectoriser
) -> Variable | None:
    """Return the path of `state` if `update` uses no unresolved state, or else None."""
    return vectorise_term(update)


def _build_total_path(
    update: Variable, state: Variable, initial: Variable, vectorise_term: _Vectoriser
) -> Variable | None:
    """Return the path of `state` as a cumulative sum if `update` adds to it, or else None."""
    terms = list(_iterate_summands(update, 1))
    if [sign for sign, term in terms if term is state] != [1]:
        return None
    summands = [(sign, term.astype(state.dtype)) for sign, term in terms if term is not state]
    signed = [term if sign > 0 else -term for sign, term in summands]
    total = reduce(pt.add, signed) if signed else pt.zeros(state.type.shape, "int8")
    increments = vectorise_term(total)
    return None if increments is None else initial + pt.cumsum(increments, axis=0)


def _iterate_summands(term: Variable, sign: int) -> Iterator[tuple[int, Variable]]:
    op = term.owner.op if term.owner else None
    if op in (pt.add, pt.sub) or (isinstance(op, ViewOp) and term.owner.inputs[0].owner):
        for index, operand in enumerate(term.owner.inputs):
            yield from _iterate_summands(operand, -sign if op == pt.sub and index else sign)
    else:
        yield sign, term


def _build_lag_path(
    update: Variable, state: Variable, initial: Variable, vectorise_term: _Vectoriser
) -> Variable | None:
    """Return the path of `state` if `update` shifts it as a fixed-length queue, or else None."""
    node = update.owner
    if not (node and isinstance(node.op, Join) and len(node.inputs) == 2):
        return None
    for order, retained in ((1, state[1:]), (-1, state[:-1])):
        old, new = node.inputs[::order]
        is_shifted = equal_computations([old], [retained])
        if is_shifted and (entries := vectorise_term(new[0])) is not None:
            stream = pt.concatenate([initial[::order], entries])
            starts = pt.arange(1, entries.shape[0] + 1)
            return stream[starts[:, None] + pt.arange(state.type.shape[0])[::order]]
    return None


def simulate_paths(
    step: Step,
    bindings: Bindings,
    outputs: Sequence[Variable],
    select_value: Callable[[Variable], Variable] = lambda rv: rv,
) -> tuple[list[Variable], Bindings]:
    """Return the series of `outputs` in a simulation, and the final state of each generator.

    `select_value` maps a distribution to its value in a step, which by default is a random draw.
    """
    values = {argument: argument for argument in step.arguments}
    for draw in step.draws:
        (value,) = substitute_variables([draw.drop_extra_axis(select_value(draw.rv))], values)
        values[draw.value] = pt.specify_shape(value, draw.value.type.shape)
    results = substitute_variables([*step.updates.values(), *outputs], values)
    # Exclude generators upstream of `step.arguments`, which belong to the outer model.
    next_generators = {
        generator: update
        for generator, update in collect_default_updates(results).items()
        if generator in step.arguments
    }
    updates = dict(zip(step.states.values(), results, strict=False)) | next_generators
    series = _build_loop(step, bindings, updates, results[len(step.states) :])
    final_generators = dict(zip(next_generators, series[len(step.states) :], strict=False))
    return series[len(updates) :], final_generators


def _build_loop(
    step: Step, bindings: Bindings, updates: Bindings, outputs: Sequence[Variable]
) -> list[Variable]:
    """Return the series of `updates` and `outputs`, from a `scan` that carries `updates`."""
    used = step.find_dependencies([*updates.values(), *outputs])
    others = [variable for variable in bindings if variable in used and variable not in updates]
    sequences = [variable for variable in others if is_batched(bindings[variable], variable)]
    constants = [variable for variable in others if variable not in sequences]

    def build_body(*arguments: Variable) -> list[Variable]:
        inner = dict(zip([*sequences, *updates, *constants], arguments, strict=True))
        results = substitute_variables([*updates.values(), *outputs], inner)
        for index, state in enumerate(updates):
            if state in step.states.values():
                results[index] = pt.specify_shape(results[index], state.type.shape)
                results[index] = results[index].astype(state.dtype)
        return results

    series = pytensor.scan(
        build_body,
        sequences=[bindings[variable] for variable in sequences],
        outputs_info=[*(bindings[state] for state in updates), *(None for _ in outputs)],
        non_sequences=[bindings[variable] for variable in constants],
        n_steps=bindings[step.length],
        return_updates=False,
    )
    return series if isinstance(series, list) else [series]
