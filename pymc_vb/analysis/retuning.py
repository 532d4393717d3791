"""Copies of a user's steps, with the final tuning of a run.

Workers tune their own copies, so the tuning is reconstructed from the stats and the draws.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.step_methods.compound import BlockedStep, CompoundStep, flat_statname
from pymc.step_methods.hmc.quadpotential import QuadPotentialDiagAdapt

from pymc_vb.core.compiled import Matrix
from pymc_vb.density.density import Density
from pymc_vb.density.layout import Point
from pymc_vb.density.unconstrain import SAMPLE_DIM, unconstrain_draws
from pymc_vb.steps.pymc_internals import list_steps

_MAX_POINTS = 2000  # draws used to estimate a diagonal metric


def read_steps(step: Any, model: pm.Model | None) -> tuple[list[BlockedStep], pm.Model]:
    """Return the flattened steps in `step`, as passed to `pm.sample`, and their model."""
    arguments = list(step) if isinstance(step, list | tuple) else [step]
    if not arguments or not all(isinstance(x, BlockedStep | CompoundStep) for x in arguments):
        raise TypeError(f"step must be what pm.sample was given, a step or a list, not {step!r}.")
    steps = list_steps(arguments)
    for member in steps:
        model = model or getattr(member, "model", None)
    model = pm.modelcontext(model)
    if unknown := [v.name for member in steps for v in member.vars if v not in model.value_vars]:
        raise ValueError(f"The step's variables {unknown} are not in the model. Pass its model=.")
    return steps, model


def read_positions(posterior: xr.Dataset, density: Density) -> Matrix:
    """Return evenly thinned finite draws of `posterior`, in PyMC's unconstrained space."""
    stride = -(-posterior.sizes["chain"] * posterior.sizes["draw"] // _MAX_POINTS)
    thinned = posterior.isel(draw=slice(None, None, stride)).stack({SAMPLE_DIM: ("chain", "draw")})
    positions = unconstrain_draws(density, thinned)
    return positions[np.isfinite(positions).all(1)]


def read_last_stats(stats: xr.Dataset, steps: Sequence[BlockedStep]) -> list[dict[str, Any]]:
    """Return the `stats` of each of `steps` at the first chain's last draw, from either backend."""
    last, all_stats = stats.isel(chain=0, draw=-1), []
    for index, step in enumerate(steps):
        step_stats = {}
        for name, (_, shape) in step.stats_dtypes_shapes.items():
            if flat_statname(index, name) in last:
                step_stats[name] = last[flat_statname(index, name)].values
            elif name in last and not shape:  # a name that several steps use gains a dimension
                stat_index = sum(name in earlier.stats_dtypes_shapes for earlier in steps[:index])
                step_stats[name] = last[name].values.ravel()[min(stat_index, last[name].size - 1)]
        all_stats.append(step_stats)
    return all_stats


def copy_tuned_step(
    step: Any,
    stats: Mapping[str, Any],
    points: Sequence[Point],
    model: pm.Model,
    rng: np.random.Generator,
) -> BlockedStep:
    """Return a copy of `step` with tuning stopped, rebuilt from its final `stats` and `points`.

    A step whose stats do not determine its tuning repeats its warm-up instead.
    """
    if hasattr(step, "create_resumed_copy"):
        return step.create_resumed_copy(points, stats, rng)
    tuned, tune = copy(step), 0
    if hasattr(step, "members"):
        tuned.setup_chain(rng, 0, 0)
        get_stats = step.merged_stats.get_step_stats
        tuned.steps = [
            copy_tuned_step(inner, get_stats(index, stats), points, model, rng)
            for index, inner in enumerate(step.steps)
        ]
        return tuned

    rows = [np.concatenate([point[var.name].ravel() for var in step.vars]) for point in points]
    sd = np.maximum(np.std(rows, axis=0), 1e-100)
    tuned.sampling_state = step.sampling_state  # copies the arrays that tuning mutates
    if isinstance(step, pm.Metropolis) and "scaling" in stats:
        shape = sd / sd.mean() if step.elemwise_update else np.ones(sd.size)
        tuned.scaling = stats["scaling"] * shape
    elif (
        isinstance(step, pm.NUTS)
        and isinstance(step.potential, QuadPotentialDiagAdapt)
        and "step_size_bar" in stats
    ):
        tuned = pm.NUTS(
            step.vars, model=model, scaling=sd**2, is_cov=True, adapt_step_size=False,
            step_scale=stats["step_size_bar"] * sd.size**0.25, max_treedepth=step.max_treedepth,
        )  # fmt: skip
    elif isinstance(step, pm.DEMetropolis):
        raise TypeError("DEMetropolis updates all the chains jointly, so one cannot be probed.")
    else:
        tune = step.default_tune_steps or 1000
    tuned.setup_chain(rng, tune, 0)
    tuned.tune, point = tune > 0, points[0]
    for _ in range(tune):
        point = tuned.step(point)[0]
    tuned.stop_tuning()
    return tuned
