"""Helpers that run a step and compare its draws with known moments."""

import arviz as az
import numpy as np
import pymc as pm

from pymc_vb.core.state import TARGET_ROW

QUIET_OPTIONS = {"progressbar": False, "quiet": True, "compute_convergence_checks": False}


def sample(step, model, draws=1000, **options):
    defaults = {"chains": 1, "cores": 1, "random_seed": 1} | QUIET_OPTIONS
    return pm.sample(draws, step=step, model=model, **defaults | options)


def continue_chain(step, draw_count):
    """Return (chain, draw, coordinate) positions after a run of `step`, without PyMC's overhead."""
    chain = step.chain
    positions = np.empty((1, draw_count, chain.state.position.shape[1]))
    for position in positions[0]:
        chain.advance_draw()
        position[:] = chain.state.get_model_point(TARGET_ROW)[0]
    return positions


def step_from_points(step, points):
    """Return one untuned draw from each of `points`, and its stats."""
    step.setup_chain(np.random.default_rng(1), 0, len(points))
    step.stop_tuning()
    moved, stats = zip(*(step.step(point) for point in points), strict=True)
    return moved, [entry for (entry,) in stats]


def compute_z_score(values, expected):
    """Return the error in the mean of (chain, draw) `values` over its Monte Carlo error."""
    values = np.asarray(values, float)
    return abs(values.mean() - expected) / float(az.mcse(values))


def compute_max_z_score(idata, moments):
    """Return the maximum z-score of the means and variances of the variables in `moments`."""
    scores = []
    for name, (mean, sd) in moments.items():
        standard = (idata.posterior[name].values - mean) / sd
        for values in np.moveaxis(standard.reshape(*standard.shape[:2], -1), -1, 0):
            scores += [compute_z_score(values, 0), compute_z_score(values**2, 1)]
    return np.max(scores)
