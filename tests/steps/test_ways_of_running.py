"""The Metropolis kernels and the wrappers under each execution option of pm.sample."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
import zarr
from pymc.backends.zarr import ZarrTrace

from pymc_vb.steps import Langevin, Lazy, RandomScan, SubMetropolis, UMIDMetropolis
from tests.steps.running import compute_max_z_score, sample

pytestmark = pytest.mark.full

with pm.Model() as MODEL:
    X = pm.Gamma("x", 3, 1)
    Y = pm.Normal("y", X, 2, shape=2)
MOMENTS = {"x": (3, np.sqrt(3)), "y": (3, np.sqrt(7))}


def propose_autoregression(x):
    return pm.Normal.dist(0.5 * x + 1.5, 2)


# Each leaves x to another step.
BUILDERS = {
    "sub": lambda: SubMetropolis([Y], proposal=propose_autoregression),
    "umid": lambda: UMIDMetropolis([Y]),
    "umid with a proposal": lambda: UMIDMetropolis([Y], proposal=propose_autoregression),
    "langevin": lambda: Langevin([Y]),
    "lazy": lambda: Lazy(pm.NUTS([Y])),
    "binomial": lambda: Lazy.binomial([pm.Slice([Y]), Langevin([Y])], 2),
    "random scan": lambda: RandomScan(
        [pm.Metropolis([Y]), pm.DEMetropolisZ([Y], S=np.ones(2)), UMIDMetropolis([Y])]
    ),
}
parametrize_steps = pytest.mark.parametrize("name", BUILDERS)


@cache
def get_step(name):
    with MODEL:
        return BUILDERS[name]()


@cache
def get_x_step():
    return UMIDMetropolis([X], transitions=3, model=MODEL)


def get_all_steps():
    return [get_x_step(), *map(get_step, BUILDERS)]


def sample_short_run(steps, **options):
    return sample(steps, MODEL, **{"draws": 30, "tune": 120, "chains": 2} | options)


def assert_draws_equal(first, second):
    for name in MOMENTS:
        np.testing.assert_array_equal(first.posterior[name], second.posterior[name])


@cache
def sample_on_one_core():
    return sample_short_run(get_all_steps())


def test_reused_step_resets_chain_state():
    first = sample_on_one_core()
    other = sample_short_run(get_all_steps(), random_seed=2, tune=150)
    assert (other.posterior["y"] != first.posterior["y"]).all()
    assert_draws_equal(sample_short_run(get_all_steps()), first)


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_seed_gives_equal_draws_in_workers(start):
    assert_draws_equal(
        sample_on_one_core(), sample_short_run(get_all_steps(), cores=2, mp_ctx=start)
    )


@pytest.mark.parametrize("cores", [1, 2])
def test_zarr_backend_stores_equal_draws(tmp_path, cores):
    trace = ZarrTrace(zarr.storage.LocalStore(tmp_path), draws_per_chunk=50)
    stored = sample_short_run(get_all_steps(), trace=trace, cores=cores, mp_ctx="fork")
    assert_draws_equal(stored, sample_on_one_core())
    for index in range(len(get_all_steps())):
        np.testing.assert_array_equal(
            stored.sample_stats[f"sampler_{index}__held"],
            sample_on_one_core().sample_stats["held"][..., index],
        )


@parametrize_steps
def test_progress_bar_shows_acceptance(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")
    sample_short_run(
        [get_x_step(), get_step(name)], draws=5, tune=0, chains=1, progressbar=True, quiet=False
    )
    assert "Accept" in capsys.readouterr().out


@parametrize_steps
@pytest.mark.parametrize("first", [True, False])
def test_compound_with_pymc_step_matches_moments(name, first):
    other = pm.NUTS([X], model=MODEL) if first else pm.Metropolis([X], model=MODEL)
    idata = sample(
        [get_step(name), other] if first else [other, get_step(name)], MODEL, 3000, tune=300
    )
    assert compute_max_z_score(idata, MOMENTS) < 4.5


def test_wrapper_runs_in_compound_with_population_step():
    with MODEL:
        steps = [pm.DEMetropolis(), Lazy(UMIDMetropolis([Y], transitions=5))]
    idata = sample(steps, MODEL, 1000, tune=200, chains=4)
    assert compute_max_z_score(idata, MOMENTS) < 4.5
    assert np.unique(idata.sample_stats["step_size"]).size == 4


@parametrize_steps
@pytest.mark.parametrize("tune", [0, 1, 7])
def test_short_warmup_gives_finite_draws(name, tune):
    idata = sample_short_run(
        [get_x_step(), get_step(name)], tune=tune, draws=60, discard_tuned_samples=False
    )
    assert (idata.posterior["y"].std("draw") > 0.3).all()
    assert np.isfinite(idata.sample_stats["lp"]).all()
    if tune:
        assert idata.warmup_posterior.sizes["draw"] == tune
        assert np.isfinite(idata.warmup_posterior["y"]).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: SubMetropolis(proposal=propose_autoregression, mass=0.0),
        lambda: UMIDMetropolis(step_size=1e-3, c=0.999, transitions=1),
        lambda: Langevin(step_size=1e-3, transitions=1),
        lambda: Lazy(Langevin(step_size=1e-3, transitions=1)),
        lambda: RandomScan([Langevin(step_size=1e-3, transitions=1)]),
    ],
    ids=["sub", "umid", "langevin", "lazy", "random scan"],
)
def test_chains_start_at_initvals(make):
    with MODEL:
        idata = sample_short_run(make(), tune=0, draws=2, initvals=[{"x": 9.0}, {"x": 0.5}])
    np.testing.assert_allclose(idata.posterior["x"][:, 0], [9, 0.5], rtol=0.01)
