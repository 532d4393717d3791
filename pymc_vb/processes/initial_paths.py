"""The support point of a process: a latent path under which the data have positive density."""

import pickle
from collections.abc import Sequence
from math import ceil
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.exceptions import SamplingError
from pytensor.compile import Mode, SharedVariable
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.type import RandomType

from pymc_vb.processes.constraints import iterate_violations, replace_checks
from pymc_vb.processes.distribution import MarkovProcessRV, get_draw
from pymc_vb.processes.internals import (
    get_initial_point_request,
    make_initial_point_expression,
    support_point_dispatcher,
)
from pymc_vb.processes.path_search import Paths, PathSearch
from pymc_vb.processes.paths import simulate_paths
from pymc_vb.processes.step import Draw
from pymc_vb.processes.substitution import broadcast_batch, substitute_variables

#: Weight of the latent log density relative to the data's. The parameters have arbitrary initial
#: values, so the latent density should affect only entries that the data do not constrain.
LATENT_WEIGHT = 0.01

#: Sections into which a time interval is split after a failed repair. Repairs take longer to fail
#: than to succeed, so this locates an infeasible time faster than bisection.
SECTION_COUNT = 10

#: The Python linker with only the merge rewrite, since compilation would outlast the search.
_MODE = Mode("py", "merge")

#: The last search for each model, with the data and initial values that it used.
_CACHE: WeakKeyDictionary[pm.Model, tuple[list[Any], dict[Draw, np.ndarray]]] = WeakKeyDictionary()


@support_point_dispatcher.register(MarkovProcessRV)
def _get_support_point(op: MarkovProcessRV, rv: Variable, *inputs: Variable) -> Variable:
    if (request := get_initial_point_request()) is None:
        return _build_support_series(rv)
    model = request[0]
    initvals = {v: x for v, x in request[1].items() if not isinstance(x, str | None)}
    shared = [
        variable.get_value(borrow=True)
        for variable in ancestors([*model.named_vars.values(), *model.rvs_to_values.values()])
        if isinstance(variable, SharedVariable) and not isinstance(variable.type, RandomType)
    ]
    key = [
        item if isinstance(item, Variable) else pickle.dumps(item)
        for item in [*model.named_vars, *initvals, *initvals.values(), *shared]
    ]
    if model not in _CACHE or _CACHE[model][0] != key:
        with np.errstate(all="ignore"):
            _CACHE[model] = key, _PathProblem(model, initvals).find_paths()
    return pt.as_tensor(_CACHE[model][1][op.step.draws[rv.index]])


def _build_support_series(rv: Variable) -> Variable:
    """Return the series of `rv` if each draw of its process is at its own support point."""
    op = rv.owner.op
    value = op.step.draws[rv.index].value
    bindings = op.bind_arguments(rv.owner.inputs)
    return simulate_paths(op.step, bindings, [value], support_point)[0][0]


def _is_count(draw: Draw) -> bool:
    return draw.value.dtype.startswith("int") and draw.category_count is None


class _PathProblem:
    """The log density as a function of the latent series, given the other initial values."""

    def __init__(self, model: pm.Model, initvals: dict[Variable, Any]) -> None:
        self._model = model
        self._draws = {rv: draw for rv in model.free_RVs if (draw := get_draw(rv))}
        self._fixed = {rv: initvals[rv] for rv in self._draws if rv in initvals}
        self._symbols = {rv: rv.type() for rv in self._draws}
        point = make_initial_point_expression(
            free_rvs=model.free_RVs, rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=initvals | self._symbols, return_transformed=True,
        )  # fmt: skip
        self._point = dict(zip(model.value_vars, point, strict=True))
        self._start = self._compute_start()

        owners = [*model.basic_RVs, *model.potentials]
        logps = model.logp(owners, jacobian=False, sum=False)
        logps = [pt.as_tensor(logp, allow_xtensor_conversion=True) for logp in logps]
        logps = substitute_variables(logps, self._point)
        terms = {
            owner: logp
            for owner, logp in zip(owners, logps, strict=True)
            if not set(ancestors([logp])).isdisjoint(self._symbols.values())
        }
        pairs = [(owner, v) for owner, logp in terms.items() for v in iterate_violations(logp)]
        self._owners = [owner for owner, _ in pairs]
        violations = replace_checks([v for _, v in pairs], keep_support=False)
        self._violations = self._compile_batched(violations)
        weights = {rv: LATENT_WEIGHT for rv in model.free_RVs}
        score = sum(weights.get(owner, 1.0) * logp.sum() for owner, logp in terms.items())
        self._scores = self._compile_batched(replace_checks([score], keep_support=True))

    def _compute_start(self) -> list[np.ndarray]:
        """Return the initial paths. Counts are 0, so that no compartment becomes negative."""
        known: dict[Variable, Variable] = {}
        for rv, draw in self._draws.items():
            given = self._fixed.get(rv, draw.options["initval"])
            if isinstance(given, str | None):
                given = 0 if _is_count(draw) else _build_support_series(rv)
            shape = (rv.owner.inputs[0], *draw.value.type.shape)
            graphs = self._model.replace_rvs_by_values([pt.full(shape, given, dtype=rv.dtype)])
            (series,) = substitute_variables(substitute_variables(graphs, self._point), known)
            values = pm.draw(series, mode="FAST_COMPILE", random_seed=0)
            known[self._symbols[rv]] = pt.constant(values)
        return [constant.data for constant in known.values()]

    def _compile_batched(self, outputs: Sequence[Variable]) -> Any:
        """Return a function that evaluates `outputs` for a batch of paths."""
        batches = {
            symbol: pt.tensor(dtype=symbol.dtype, shape=(None, *symbol.type.shape))
            for symbol in self._symbols.values()
        }
        size = next(iter(batches.values())).shape[0]
        results = substitute_variables(outputs, batches)
        results = [broadcast_batch(*pair, size) for pair in zip(results, outputs, strict=True)]
        function = pm.compile(
            list(batches.values()), results, random_seed=0, mode=_MODE,
            on_unused_input="ignore",
        )  # fmt: skip
        shapes = [start.shape for start in self._start]
        return lambda paths: function(
            *(path.reshape(-1, *shape) for path, shape in zip(paths, shapes, strict=True))
        )

    def _compute_violations(self, paths: Paths) -> list[np.ndarray]:
        return [
            array.reshape(len(array), *array.shape[1:2] or [1], -1 if array.size else 0)
            for array in self._violations(paths)
        ]

    def _compute_scores(self, paths: Paths) -> np.ndarray:
        (scores,) = self._scores(paths)
        return np.where(np.isfinite(scores), scores, -np.inf)

    def find_paths(self) -> dict[Draw, np.ndarray]:
        """Return a feasible series for each draw, or raise a `SamplingError`."""
        rng = np.random.default_rng(0)
        search = PathSearch(self._compute_violations, self._compute_scores, rng)
        draws = list(self._draws.values())
        movable = [index for index, rv in enumerate(self._draws) if rv not in self._fixed]
        start = [path.reshape(len(path), -1) for path in self._start]
        paths = self._find_feasible_paths(search, start, movable)
        counts = [i for i in movable if _is_count(draws[i]) and draws[i].options["initval"] is None]
        paths = search.maximise_score(paths, counts)
        triples = zip(draws, paths, self._start, strict=True)
        return {draw: path.reshape(start.shape) for draw, path, start in triples}

    def _find_feasible_paths(self, search: PathSearch, paths: Paths, movable: list[int]) -> Paths:
        """Return `paths` repaired by `search`, or raise `SamplingError` at the infeasible time."""
        length = max(map(len, paths))
        shapes = [v.shape[1:] for v in self._compute_violations([path[None] for path in paths])]
        # Each row's last time index. A one-row constraint, such as a total, has the index `length`.
        times = [
            np.arange(1, rows + 1)[:, None] * length // rows - (rows > 1 or length == 1)
            for rows, _ in shapes
        ]
        feasible, stride = -1, length + 1
        while stride and feasible < length:
            cutoff = min(feasible + stride, length)
            pairs = zip(times, shapes, strict=True)
            weights = [(time <= cutoff) * np.ones(shape) for time, shape in pairs]
            if repaired := search.repair_paths(paths, movable, weights):
                feasible, paths = cutoff, repaired
            else:
                stride = ceil((cutoff - feasible) / SECTION_COUNT) if cutoff > feasible + 1 else 0
        if feasible == length:
            return paths
        violations = self._compute_violations([path[None] for path in paths])
        failures = [
            (times[index][row, 0], owner in self._model.free_RVs, owner.name, row, shapes[index][0])
            for index, owner in enumerate(self._owners)
            for row in np.flatnonzero(violations[index][0].any(1))
        ]
        _, _, name, row, row_count = min(failures)
        location = f" at time index {row}" if row_count == length else f" at index {row}"
        raise SamplingError(
            f"No path of the MarkovProcess was found that gives {name!r} a positive probability"
            f"{location if row_count > 1 or length == 1 else ''}, given the earlier data. Check "
            "that value, `init` and the step. The parameters were at their initial values, so set "
            "the `initval` of any that limits the path. If you know a feasible path, give it as "
            "the `initval` of each draw in the step."
        )
