"""A warm start fits the same transforms and kernels as a cold start."""

import numpy as np
import pymc as pm
import pytest

import pymc_vb as vb
from pymc_vb.kernels.directional import DirectionalKernel
from pymc_vb.transforms.softplus import SoftplusTransform
from tests.steps.tempering import run_sampler


def add_group_scale():
    rng = np.random.default_rng(0)
    effects = pm.HalfNormal("scale", 5) * pm.Normal("effects", shape=60)
    pm.Poisson("y", pm.math.exp(effects), observed=rng.poisson(np.exp(rng.normal(0, 0.3, 60))))
    pm.Normal("z", pm.HalfNormal("magnitude", 5), 1, observed=2.0)


def add_latent_counts():
    counts = pm.Poisson("counts", pm.math.exp(pm.Normal("log_rate", 4, 1)), shape=20)
    pm.Normal("y", counts, 200, observed=np.full(20, 60))


@pytest.mark.full
@pytest.mark.parametrize(
    ("add_variables", "kind"),
    [(add_group_scale, SoftplusTransform), (add_latent_counts, DirectionalKernel)],
)
def test_warm_start_keeps_the_fitted_plugin(add_variables, kind):
    with pm.Model() as model:
        add_variables()
    idata = None
    for _ in ("cold", "warm"):
        step = vb.TAHMC(model=model, scouts=0, warm_start=idata)
        idata, config = run_sampler(model, step=step), step.chain.state.config
        assert kind in map(type, config.transforms + config.kernels)
