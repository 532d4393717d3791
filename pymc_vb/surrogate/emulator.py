"""The local models as one piecewise density, which the standard kernels can sample."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.settings import Settings
from pymc_vb.core.compiled import Indices, Matrix, Vector
from pymc_vb.core.components import Component
from pymc_vb.core.structure import ModelStructure
from pymc_vb.core.target import LOGP_SIGNATURE, Target
from pymc_vb.search.masses import estimate_log_ratio
from pymc_vb.surrogate.local_model import LocalModel
from pymc_vb.surrogate.piecewise import TERM_COUNT, compute_piecewise_logp, write_predictions

_CALL_COST = 0.5  # microseconds for an evaluation
_TERM_COST = 0.006  # microseconds for each polynomial term
_ENTRY_COST = 0.0005  # microseconds for each matrix entry
_REGION_OVERLAP = 3.0  # nats of score within which a neighbour's points are also fitted
_BRIDGE_DRAW_COUNT = 1000  # draws from a model's normal, to estimate its mass
_MAX_REFINEMENTS = 4  # of a leapfrog step; more would occur only at region boundaries


class Prediction(NamedTuple):
    """For each point: its log density, its model, and whether it is outside the bounding box."""

    logps: Vector
    model_indices: Indices
    is_outside: np.ndarray


class Emulator:
    """The piecewise density of `models`."""

    def __init__(self, models: Sequence[LocalModel]) -> None:
        self.models = list(models)
        starts = 1 + len(models) + np.cumsum([0, *(model.table.size for model in models[:-1])])
        self._table = np.concatenate([[len(models)], starts, *(each.table for each in models)])

    def predict_logps(self, positions: Matrix) -> Prediction:
        """Return the prediction at each of `positions`."""
        out = np.empty((3, len(positions)))
        write_predictions(self._table, np.ascontiguousarray(positions), out)
        return Prediction(out[0], out[1].astype(np.int64), out[2] > 1)

    def create_context(self, context: WarmupContext) -> WarmupContext:
        """Return a context for this density, with the prior and generator of `context`."""
        d, term_count = context.dimension, max(model.table[TERM_COUNT] for model in self.models)
        cost = _CALL_COST + _TERM_COST * term_count + _ENTRY_COST * (4 + len(self.models)) * d**2
        cast(Any, compute_piecewise_logp).compile(LOGP_SIGNATURE)
        structure = ModelStructure(d, shapes=((d,),))
        target = Target(compute_piecewise_logp, self._table.view(np.uint8), structure, True, cost)
        return WarmupContext(target, Settings(n_temperatures=1), context.prior, context.rng)

    def create_component(self, context: WarmupContext, k: int) -> Component:
        """Return the component for moves in model `k`."""
        model = self.models[k]
        component = context.create_component(model.centre, model.metric, model.step)
        return replace(component, refinements=_MAX_REFINEMENTS)

    def estimate_log_masses(self, rng: np.random.Generator) -> None:
        """Set each model's `log_mass` by bridge sampling, with normal draws from `rng`."""
        for k, model in enumerate(self.models):
            draws = model.draw_normal(_BRIDGE_DRAW_COUNT, rng)
            logps, model_indices, _ = self.predict_logps(draws)
            logps = np.where(model_indices == k, logps, -np.inf)
            ratios = model.logps - model.compute_score(model.design_points)
            model.log_mass = estimate_log_ratio(ratios, logps - model.compute_score(draws))[0]


def compute_memberships(models: Sequence[LocalModel], positions: Matrix) -> np.ndarray:
    """Return for each model a mask of the `positions` in or near its region."""
    scores = np.array([model.compute_score(positions) for model in models])
    return scores >= scores.max(0) - _REGION_OVERLAP


def restrict_to_regions(models: Sequence[LocalModel], min_fraction: float) -> list[LocalModel]:
    """Return `models` with only in-region design points; drop any below `min_fraction` of them."""
    kept = []
    for k, model in enumerate(models):
        points = model.design_points
        is_inside = np.argmax([other.compute_score(points) for other in models], axis=0) == k
        if is_inside.mean() >= min_fraction:
            logps = model.logps[is_inside]
            kept.append(replace(model, design_points=points[is_inside], logps=logps))
    return kept or [models[0]]
