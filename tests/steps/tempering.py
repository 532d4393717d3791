"""Models and accuracy checks that TAHMC's tests share."""

from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Op

import pymc_vb as vb
from benchmarks.targets.multimodal import build_normal_mixture
from tests.steps.running import compute_z_score, sample

MAX_Z_SCORE = 4.5


def run_sampler(model, draws=1000, step=None, **options):
    return sample(step or vb.TAHMC(model=model), model, draws, **{"chains": 2} | options)


def compute_max_error(target, idata, min_ess=100):
    """Return the maximum z-score among a target's weights, means and variances."""
    draws = {name: values.values for name, values in idata.posterior.items()}
    checks = []
    if target.classify_draws:
        labels = target.classify_draws(draws)
        checks += [(labels == k, w) for k, w in enumerate(target.weights) if 0.02 < w < 0.98]
    for name, (mean, sd) in target.moments.items():
        standard = ((draws[name] - mean) / sd).reshape(*draws[name].shape[:2], -1)
        checks += [(z**p, p - 1) for z in np.moveaxis(standard, -1, 0) for p in (1, 2)]
    # A chain that barely moves would pass because of its large Monte Carlo error.
    if any(np.ptp(1.0 * x) == 0 or az.ess(1.0 * x, method="mean") < min_ess for x, _ in checks):
        return np.inf
    return max(compute_z_score(values, expected) for values, expected in checks)


@cache
def get_three_mode_target():
    centres = np.array([[-9.0, 2.0], [1.0, -8.0], [8.0, 7.0]])
    widths = np.array([[0.4, 0.6], [1.0, 0.7], [0.6, 1.2]])
    return build_normal_mixture(centres, widths, np.array([0.5, 0.3, 0.2]))


@cache
def get_three_mode_step():
    return vb.TAHMC(model=get_three_mode_target().model)


@cache
def get_three_mode_run():
    return run_sampler(
        get_three_mode_target().model, step=get_three_mode_step(), discard_tuned_samples=False
    )


class BlackBox(Op):
    """A log likelihood in plain Python, with no gradient, that counts its calls."""

    def __init__(self, function):
        self.function, self.calls = function, 0

    def make_node(self, x):
        return Apply(self, [pt.as_tensor(x)], [pt.dscalar()])

    def perform(self, node, inputs, outputs):
        self.calls += 1
        outputs[0][0] = np.asarray(self.function(inputs[0]), float)


def build_black_box_model(function):
    box = BlackBox(function)
    with pm.Model() as model:
        pm.Potential("likelihood", box(pm.Normal("x", 0, 10, shape=2)))
    return model, box
