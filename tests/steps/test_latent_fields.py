"""Latent Gaussian models get a transport map, and keep their exact tails and modes."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats

import pymc_vb as vb
from pymc_vb.search.marginal import get_field_transform
from tests.steps.running import compute_z_score, sample
from tests.steps.tempering import MAX_Z_SCORE
from tests.transforms.fields import build_lattice_laplacian

TAIL_PROBABILITY = 0.001
LOG_SCALES = np.linspace(-14, 2, 3201)
DAY_COUNT = 400

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("without_latent_blocks")]


def sample_with_transport(model, draws=1000, **options):
    step = vb.TAHMC(model=model, **options)
    idata = sample(step, model, draws, chains=2)
    assert get_field_transform(step.chain.tuning.result.config)
    return idata


def compute_walk_covariance(size):
    return np.minimum.outer(*[np.arange(1.0, size + 1)] * 2)


def compute_scale_log_masses(residuals, covariance):
    """Return the log posterior on LOG_SCALES, for a half-normal scale and unit noise."""
    values, vectors = np.linalg.eigh(covariance)
    sd = np.sqrt(1 + np.exp(2 * LOG_SCALES)[:, None] * values)
    log_prior = stats.halfnorm.logpdf(np.exp(LOG_SCALES)) + LOG_SCALES
    return stats.norm.logpdf(residuals @ vectors, 0, sd).sum(1) + log_prior


def add_centred_walk(scale, size):
    return pm.GaussianRandomWalk("x", 0, scale, init_dist=pm.Normal.dist(0, scale), shape=size)


def add_innovations(scale, size):
    return pt.cumsum(scale * pm.Normal("x", shape=size))


def add_centred_groups(scale, size):
    return pm.Normal("x", 0, scale, shape=size)


def compute_tail_z_score(log_scales, log_masses):
    masses = special.softmax(log_masses)
    levels = [TAIL_PROBABILITY, 0.5, 1 - TAIL_PROBABILITY]
    quantiles = np.interp(levels, masses.cumsum() - masses / 2, LOG_SCALES)
    errors = [abs((log_scales < q).mean() - p) for q, p in zip(quantiles, levels, strict=True)]
    counts = [
        min(az.ess((log_scales < q) * 1.0, method="mean"), log_scales.size) for q in quantiles
    ]
    return np.max(errors / np.sqrt(np.multiply(levels, levels[::-1]) / counts))


@pytest.mark.parametrize("add_field", [add_centred_walk, add_innovations, add_centred_groups])
def test_tail_quantiles_of_scale_match_quadrature(add_field):
    size = {add_centred_walk: 60, add_innovations: 300, add_centred_groups: 3000}[add_field]
    covariance = np.eye(size) if add_field is add_centred_groups else compute_walk_covariance(size)
    observed = np.random.default_rng(0).normal(size=size)
    with pm.Model() as model:
        pm.Normal("y", add_field(pm.HalfNormal("scale"), size), 1, observed=observed)
    draws = sample_with_transport(model, 15_000, transitions=3).posterior["scale"].values
    log_scales, log_masses = np.log(draws), compute_scale_log_masses(observed, covariance)
    assert compute_tail_z_score(log_scales, log_masses) < MAX_Z_SCORE
    truncated = np.maximum(log_scales, np.quantile(log_scales, 2 * TAIL_PROBABILITY))
    assert compute_tail_z_score(truncated, log_masses) > MAX_Z_SCORE


@pytest.mark.parametrize("add_field", [add_centred_walk, add_innovations])
def test_modes_with_different_field_scales_have_exact_weights(add_field):
    """One sign of the slope leaves a trend for the field to explain, and the other leaves none."""
    trend, covariance = np.linspace(0, 2, DAY_COUNT), compute_walk_covariance(DAY_COUNT)
    observed = trend + np.random.default_rng(0).normal(size=DAY_COUNT)
    slopes = np.add.outer([-1, 1], np.linspace(-0.05, 0.05, 9))
    log_masses = stats.norm.logpdf(slopes**2, 1, 0.02) + stats.norm.logpdf(slopes, -5, 1)
    for index, slope in np.ndenumerate(slopes):
        by_scale = compute_scale_log_masses(observed - slope * trend, covariance)
        log_masses[index] += special.logsumexp(by_scale)
    expected = special.softmax(log_masses)[1].sum()
    assert 0.02 < expected < 0.98
    with pm.Model() as model:
        slope, field = pm.Normal("slope", -5), add_field(pm.HalfNormal("scale"), DAY_COUNT)
        pm.Normal("power", slope**2, 0.02, observed=1)
        pm.Normal("y", slope * trend + field, 1, observed=observed)
    idata = sample_with_transport(model)
    assert compute_z_score(idata.posterior["slope"] > 0, expected) < MAX_Z_SCORE


@pytest.mark.parametrize("seed", range(2))
def test_aliased_frequency_beside_a_field_visits_both_aliases(seed):
    """The gain from fitting the field's two scales exceeds the barrier between the aliases."""
    rng, times = np.random.default_rng(seed), np.arange(12)
    with pm.Model() as model:
        observed = rng.normal(rng.normal(0, 0.2, 200).cumsum(), 0.3)
        path = add_centred_walk(pm.HalfNormal("scale"), observed.size)
        pm.Normal("y", path, pm.HalfNormal("noise"), observed=observed)
        wave = pt.cos(pm.Uniform("frequency", 0, 6) * times)
        pm.Normal("z", wave, 0.3, observed=np.cos(2 * times))
    frequencies = sample_with_transport(model).posterior["frequency"]
    assert compute_z_score(frequencies > np.pi, 0.5) < MAX_Z_SCORE


def test_cycle_is_explained_by_the_field_or_by_its_amplitude():
    """The second mode needs a small scale and an amplitude far from its prior, both at once."""
    size, rng = 120, np.random.default_rng(0)
    cycle, amplitudes = np.sin(2 * np.pi * np.arange(size) / 12), np.linspace(-4, 18, 221)
    observed, covariance = 16 * cycle + rng.normal(size=size), compute_walk_covariance(size)
    log_likelihoods = [
        special.logsumexp(compute_scale_log_masses(observed - amplitude * cycle, covariance))
        for amplitude in amplitudes
    ]

    def compute_weight(sd):
        masses = special.softmax(log_likelihoods + stats.norm.logpdf(amplitudes, 0, sd))
        return masses[amplitudes > 12].sum()

    sd = optimize.brentq(lambda sd: compute_weight(sd) - 0.5, 0.2, 2)
    with pm.Model() as model:
        path = add_centred_walk(pm.HalfNormal("scale"), size)
        pm.Normal("y", path + pm.Normal("amplitude", 0, sd) * cycle, 1, observed=observed)
    idata = sample(vb.TAHMC(model=model), model, chains=2)
    assert compute_z_score(idata.posterior["amplitude"] > 12, 0.5) < MAX_Z_SCORE


def test_field_with_two_conditional_modes_visits_both():
    rng = np.random.default_rng(0)
    observed = rng.normal((3 + rng.normal(0, 0.05, DAY_COUNT).cumsum()) ** 2)
    with pm.Model() as model:
        first, scale = pm.Normal.dist(0.5, 3), pm.HalfNormal("scale", 0.1)
        path = pm.GaussianRandomWalk("x", 0, scale, init_dist=first, shape=DAY_COUNT)
        pm.Normal("y", path**2, 1, observed=observed)
    first_values = sample(vb.TAHMC(model=model), model, chains=2).posterior["x"].values[..., 0]
    # The likelihood is even, so only the first value's prior depends on the sign.
    expected = special.expit(np.abs(first_values) / 9).mean()
    assert compute_z_score(first_values > 0, expected) < MAX_Z_SCORE


def add_autoregression(scale):
    first = pm.Normal.dist(0, scale)
    return pm.AR("x", pm.Beta("phi", 8, 2), scale, init_dist=first, shape=DAY_COUNT)


def add_scanned_autoregression(scale):
    innovations, start = scale * pm.Normal("x", shape=DAY_COUNT), pt.zeros((), "float64")
    return pytensor.scan(
        lambda innovation, previous, phi: phi * previous + innovation,
        [innovations], [start], [pm.Beta("phi", 8, 2)], return_updates=False,
    )  # fmt: skip


def add_integrated_walk(scale):
    return pt.cumsum(add_innovations(scale / 50, DAY_COUNT))


def add_walks_in_columns(scale):
    return pt.cumsum(scale * pm.Normal("x", shape=(DAY_COUNT // 4, 4)), axis=0).T.ravel()


def add_two_fields(scale):
    return add_centred_walk(scale, DAY_COUNT) + pm.Normal(
        "u", 0, pm.HalfNormal("sd"), shape=DAY_COUNT
    )


def add_intrinsic_lattice(scale):
    return scale * pm.ICAR("x", W=(build_lattice_laplacian(20) < 0).astype(int))


def add_proper_lattice(scale):
    adjacency, alpha = (build_lattice_laplacian(20) < 0).astype(int), pm.Beta("alpha", 2, 1)
    return pm.CAR("x", np.zeros(DAY_COUNT), adjacency, alpha, scale**-2)


@pytest.mark.parametrize(
    "add_field",
    [
        add_autoregression,
        add_scanned_autoregression,
        add_integrated_walk,
        add_walks_in_columns,
        add_two_fields,
        add_intrinsic_lattice,
        add_proper_lattice,
    ],
)
def test_each_field_form_has_bounded_gradient_count(add_field):
    signal = np.sin(np.arange(DAY_COUNT) / 30)
    observed = signal + 0.5 * np.random.default_rng(0).standard_t(4, DAY_COUNT)
    with pm.Model() as model:
        # With an effect for each observation, a heavy-tailed likelihood is far from normal.
        nu = 30 if add_field is add_two_fields else 4
        pm.StudentT("y", nu, mu=add_field(pm.HalfNormal("scale")), sigma=0.5, observed=observed)
    idata = sample_with_transport(model, 500, scouts=0)
    assert idata.sample_stats["n_evals"].sum() / az.ess(idata, var_names="scale")["scale"] < 60
