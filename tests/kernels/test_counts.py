"""The moves of latent counts: exactness beyond the contract, and whole runs with known answers."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_vb as vb
from benchmarks.targets.target import Target
from pymc_vb.adaptation.count_metric import fit_gradient_kernel, reduce_lattice
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.local_moves import apply_kernels
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.kernels.count_gradient import PATH_LENGTH, CountGradientKernel
from pymc_vb.transforms.softplus import SoftplusTransform
from tests.kernels import enumerable
from tests.kernels.enumerable import MAX_Z_SCORE, apply_once, compute_balance_z_score, prepare_case
from tests.steps.tempering import compute_max_error, run_sampler


def test_reduced_basis_spans_the_lattice_and_keeps_a_stiff_total():
    gram = np.eye(12) / 10 + 1e3
    basis, curvatures = reduce_lattice(gram)
    assert abs(np.linalg.det(basis)) == pytest.approx(1) and (basis == basis.round()).all()
    np.testing.assert_allclose(curvatures, np.diag(basis @ gram @ basis.T))
    assert (curvatures < 1).sum() == 11 and not basis[curvatures < 1].sum(1).any()


@pytest.mark.parametrize("beta", [1.0, 0.6])
@pytest.mark.parametrize("log_rate", [0.0, 0.15])
def test_refined_trajectories_are_exact_only_at_the_right_temperature(beta, log_rate):
    context, mixture, starts = prepare_case(enumerable.add_compartment, 0, 1.0)
    mixture = context.create_mixture(mixture.components)
    kernel = fit_gradient_kernel(context.target, starts[:400], 3.0)  # beyond the stability limit
    kernel.tuning[PATH_LENGTH], kernel.log_rates[1:] = 5.0, log_rate
    assert len(kernel.basis) == 2
    ends = apply_once(context, mixture, [kernel], starts, beta)
    assert (ends != starts).any(1).mean() > 0.1
    assert (compute_balance_z_score(starts, ends) < MAX_Z_SCORE) == (beta == 1)


def test_gradient_kernel_is_exact_under_a_transform():
    context, mixture, starts = prepare_case(enumerable.add_compartment, 0, 1.0)
    state, kernel = context.state, fit_gradient_kernel(context.target, starts[:400], 0.7)
    state.set_config(
        SamplerConfig((kernel,), (SoftplusTransform(np.array([0]), np.zeros(1), np.ones(1)),))
    )
    ends = np.empty_like(starts)
    for start, end in zip(starts, ends, strict=True):
        state.set_position(TARGET_ROW, state.from_model(start))
        apply_kernels(state, mixture, TARGET_ROW, 1.0, True)
        end[:] = state.get_model_point(TARGET_ROW)[0]
    assert (ends[:, 1:] != starts[:, 1:]).any(1).mean() > 0.3
    assert compute_balance_z_score(starts, ends) < MAX_Z_SCORE


def build_final_size(population, day_count=24):
    """Everyone leaves one compartment by the last day, and half of the departures are reported.

    Given the hazard, the reports and the unreported departures are multinomial.
    """

    def compute_fractions(hazard):
        return special.softmax(-np.multiply.outer(hazard, np.arange(day_count)), axis=-1)

    rng = np.random.default_rng(0)
    y = rng.binomial(rng.multinomial(population, compute_fractions(0.1)), 0.5)
    initial = y + rng.multinomial(population - y.sum(), compute_fractions(0.0))
    with pm.Model() as model:
        hazard = pm.Gamma("hazard", 2, 10)
        counts = pm.DiscreteUniform("counts", 0, population, shape=day_count, initval=initial)
        days_left = day_count - np.arange(day_count - 1)
        probability = pt.expm1(-hazard) / pt.expm1(-hazard * days_left)
        remaining = (population - pt.cumsum(counts) + counts)[:-1]
        pm.Potential("exits", pm.logp(pm.Binomial.dist(remaining, probability), counts[:-1]))
        pm.Potential("total", pt.switch(pt.eq(counts.sum(), population), 0, -np.inf))
        pm.Binomial("y", counts, 0.5, observed=y)
    grid = np.linspace(1e-4, 0.4, 20_000)
    fractions, unreported = compute_fractions(grid), population - y.sum()
    weights = special.softmax(stats.gamma.logpdf(grid, 2, scale=0.1) + np.log(fractions) @ y)
    means = y + unreported * fractions
    variance = weights @ (unreported * fractions * (1 - fractions) + (means - weights @ means) ** 2)
    moments = {"hazard": (weights @ grid, np.sqrt(np.cov(grid, aweights=weights, ddof=0)))}
    return Target(model, moments | {"counts": (weights @ means, np.sqrt(variance))})


@pytest.mark.full
@pytest.mark.parametrize("population", [30, 1_000_000])
def test_path_with_a_fixed_total_is_sampled_at_any_size(population):
    target = build_final_size(population)
    idata = run_sampler(target.model, step=(step := vb.TAHMC(model=target.model)))
    kinds = [type(kernel) for kernel in step.chain.state.config.kernels]
    assert population < 100 or CountGradientKernel in kinds
    assert compute_max_error(target, idata, min_ess=300) < MAX_Z_SCORE
    assert vb.diagnose(idata).trusted


@pytest.mark.full
def test_gradient_kernel_omits_a_large_variable_that_shares_no_term_with_the_counts():
    target = build_final_size(1_000_000)
    with target.model:
        pm.Normal("unrelated", shape=100)
    target.moments["unrelated"] = np.zeros(100), np.ones(100)
    idata = run_sampler(target.model, step=(step := vb.TAHMC(model=target.model, scouts=32)))
    (kernel,) = [k for k in step.chain.state.config.kernels if type(k) is CountGradientKernel]
    assert kernel.continuous_count == 1
    assert compute_max_error(target, idata, min_ess=300) < MAX_Z_SCORE


@pytest.mark.full
def test_search_finds_a_mode_with_another_path():
    """Few cases with a high reporting rate explain the data as well as many with a low one."""
    population, y = 20_000, np.random.default_rng(0).poisson(20, 20)
    with pm.Model() as model:
        logit, log_hazard = pm.Normal("logit"), pm.Normal("log_hazard", -6)
        pm.Potential("two_rates", -20 * (logit**2 - 1) ** 2)
        counts = pm.DiscreteUniform("counts", 0, population, shape=y.size, initval=2 * y)
        exits = pm.Binomial.dist(population - pt.cumsum(counts) + counts, pt.exp(log_hazard))
        pm.Potential("exits", pm.logp(exits, counts))
        pm.Binomial("y", counts, pt.sigmoid(logit), observed=y)
    u, h = np.meshgrid(np.linspace(-2, 2, 200), np.linspace(-8, -4, 400))
    p = (special.expit(u) * np.exp(h))[..., None] * (-np.expm1(h))[..., None] ** np.arange(y.size)
    log_mass = np.log(p) @ y + (population - y.sum()) * np.log1p(-p.sum(-1))
    log_mass -= u**2 / 2 + 20 * (u**2 - 1) ** 2 + (h + 6) ** 2 / 2
    weight = special.softmax(log_mass)[u > 0].sum()
    target = Target(model, {}, lambda draws: draws["logit"] > 0, np.array([1 - weight, weight]))
    assert compute_max_error(target, run_sampler(model, 300)) < MAX_Z_SCORE
