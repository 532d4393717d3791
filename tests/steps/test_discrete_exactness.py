"""Hidden chains, sweeps and sorted matrices give their exact posteriors through `pm.sample`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_vb as vb
from tests.steps.running import compute_max_z_score, compute_z_score, continue_chain
from tests.steps.tempering import MAX_Z_SCORE, run_sampler

pytestmark = pytest.mark.full


def test_hidden_chain_handles_underflow_of_filtered_probabilities():
    counts = np.repeat([1000, 2000, 1000, 2000], [5, 3, 10, 5])
    with pm.Model() as model:
        state = pm.Bernoulli("state", 0.5, shape=counts.size, initval=np.zeros(counts.size, int))
        hazard = pm.Beta("hazard", 1, 1)
        log_transition = pt.stack([pt.log1p(-hazard), pt.log(hazard), -np.inf, 0.0])
        pm.Potential("transitions", log_transition[2 * state[:-1] + state[1:]])
        pm.Poisson("y", 1000 + 1000 * state, observed=counts)
    idata, hazard = run_sampler(model), stats.beta(2, 18)
    assert ((idata.posterior["state"] == 0).sum("state_dim_0") == 18).all()
    assert compute_max_z_score(idata, {"hazard": (hazard.mean(), hazard.std())}) < MAX_Z_SCORE


def test_hidden_chain_moves_when_a_count_makes_a_state_impossible():
    counts = np.array([2, 1, 0, 0, 0, 0, 0, 0, 1, 2])
    with pm.Model() as model:
        occupied = pm.Bernoulli("occupied", 0.5, shape=counts.size)
        pm.Potential("persistence", 1.0 * pt.eq(occupied[1:], occupied[:-1]))
        pm.Binomial("y", pm.Poisson("abundance", 3.0 * occupied), 0.4, observed=counts)
    states = np.array(list(np.ndindex(*[2] * counts.size)))
    log_mass = (states[:, 1:] == states[:, :-1]).sum(1)
    expected = (
        special.softmax(log_mass + stats.poisson.logpmf(counts, 1.2 * states).sum(1)) @ states
    )
    draws = run_sampler(model).posterior["occupied"].values
    assert max(compute_z_score(draws[..., t], expected[t]) for t in range(2, 8)) < MAX_Z_SCORE


def test_sweep_is_unbiased_under_a_parameter_check():
    with pm.Model() as model:
        theta = pm.Uniform("theta")
        exposure = pm.Bernoulli("a", 0.3, shape=4) + pm.Bernoulli("b", 0.1, shape=4)
        pm.Bernoulli("y", 0.1 + 0.9 * theta * exposure, observed=np.ones(4, int))
        step = vb.TAHMC(n_temperatures=1, transitions=2)
    grid = (np.arange(2000) + 0.5) / 2000
    p = 0.1 + 0.9 * grid[:, None] * np.arange(3)
    weights = ((p * (p <= 1)) @ np.convolve([0.7, 0.3], [0.9, 0.1])) ** 4
    run_sampler(model, 10, step, chains=1)
    draws = special.expit(continue_chain(step, 300_000)[..., 0])
    assert compute_z_score(draws > 0.5, weights[grid > 0.5].sum() / weights.sum()) < MAX_Z_SCORE


def test_block_model_with_a_sorted_matrix_matches_its_conjugate_posterior():
    community, (sender, receiver) = np.arange(40) % 2, np.nonzero(1 - np.eye(40))
    probabilities = np.array([[0.5, 0.05], [0.05, 0.8]])[community[sender], community[receiver]]
    edges = np.random.default_rng(0).binomial(1, probabilities)
    with pm.Model() as model:
        label = pm.Categorical("label", [0.5, 0.5], shape=40)
        probability = pm.Beta("probability", 1, 1, shape=(2, 2))
        pm.Bernoulli("edges", probability[label[sender], label[receiver]], observed=edges)
        pm.Deterministic("within", pt.sort(pt.diag(probability)))
    is_internal = np.array([(community[sender] == k) & (community[receiver] == k) for k in (0, 1)])
    idata, exact = (
        run_sampler(model),
        stats.beta(1 + is_internal @ edges, 1 + is_internal @ (1 - edges)),
    )
    assert compute_max_z_score(idata, {"within": (exact.mean(), exact.std())}) < MAX_Z_SCORE
    assert (idata.sample_stats["relabellings"] == 2).all()


def test_markov_model_with_a_sorted_transition_matrix_matches_quadrature():
    rng = np.random.default_rng(1)
    counts = rng.poisson(np.array([0.02, 3.0])[np.cumsum(rng.random(300) < 0.1) % 2])

    def update_filter(emission, filtered, transition):
        joint = (filtered[0] * transition[0] + filtered[1] * transition[1]) * emission
        return joint / joint.sum(0), joint.sum(0)

    with pm.Model() as model:
        transition = pm.Dirichlet("transition", np.ones((2, 2)))
        log_rate = pm.Normal("log_rate", 0, 2, shape=2)
        emissions = pt.exp(counts[:, None] * log_rate - pt.exp(log_rate))
        _, likelihoods = pytensor.scan(
            update_filter, [emissions], [np.full(2, 0.5), None], [transition], return_updates=False
        )
        pm.Potential("counts", pt.log(likelihoods).sum())
        pm.Deterministic("persistence", pt.diag(transition)[pt.argsort(log_rate)])

    axes = np.linspace([-11, 0.7, 1, 0.5], [-1.5, 1.5, 5, 4], 20).T
    grid = np.reshape(np.meshgrid(*axes), (4, -1))
    log_rates, persistence = grid[:2], special.expit(grid[2:])
    matrices = np.where(np.eye(2)[..., None], persistence[:, None], 1 - persistence[:, None])
    log_mass = (stats.norm.logpdf(log_rates, 0, 2) + np.log(persistence * (1 - persistence))).sum(0)
    filtered = np.full_like(log_rates, 0.5)
    for count in counts:
        emission = np.exp(count * log_rates - np.exp(log_rates))
        filtered, likelihood = update_filter(emission, filtered, matrices)
        log_mass += np.log(likelihood)
    mean, square = (persistence**power @ special.softmax(log_mass) for power in (1, 2))
    assert (
        compute_max_z_score(run_sampler(model), {"persistence": (mean, (square - mean**2) ** 0.5)})
        < MAX_Z_SCORE
    )


def test_sweep_mixes_when_a_parameter_check_defines_the_support():
    with pm.Model() as model:
        counts = pm.Poisson("counts", 3, shape=200)
        pm.Bernoulli("y", counts / 4, observed=np.ones(200, int))
    values = np.arange(5)
    mean = np.average(values, weights=stats.poisson.pmf(values, 3) * values)
    draws = run_sampler(model, 300, vb.TAHMC(model=model, scouts=0)).posterior["counts"]
    assert compute_z_score(draws.mean("counts_dim_0"), mean) < MAX_Z_SCORE
    assert (draws.std("draw") > 0.5).all()


def test_boundary_that_depends_on_a_discrete_variable_is_crossed():
    with pm.Model() as model:
        k, x = pm.Bernoulli("k", 0.5), pm.Normal("x", initval=1.0)
        pm.Potential("bound", pt.where(x > 2 * k - 1.5, 0, -np.inf))
    masses = stats.norm.sf([-1.5, 0.5])
    draws = run_sampler(model, step=vb.TAHMC(model=model, scouts=0)).posterior["x"]
    assert compute_z_score(draws < 0.5, (masses[0] - masses[1]) / masses.sum()) < MAX_Z_SCORE


def test_exchangeable_angles_match_quadrature():
    with pm.Model() as model:
        angles = pm.VonMises("angles", 0, 1, shape=2)
        pm.Potential("repulsion", -3 * pt.cos(angles[0] - angles[1]))
    a, b = np.meshgrid(*[np.linspace(-np.pi, np.pi, 240, endpoint=False) + np.pi / 240] * 2)
    marginal = special.softmax(np.cos(a) + np.cos(b) - 3 * np.cos(a - b)).sum(0)
    draws = run_sampler(model, 4000, random_seed=2).posterior["angles"].values[..., 0]
    sectors = np.floor(np.mod(draws + np.pi, 2 * np.pi) / (np.pi / 4))
    expected = marginal.reshape(8, -1).sum(1)
    assert max(compute_z_score(sectors == i, p) for i, p in enumerate(expected)) < MAX_Z_SCORE


def test_table_with_both_margins_fixed_is_hypergeometric():
    with pm.Model() as model:
        odds = pm.Beta("odds", 1, 1)
        table = pm.Multinomial("table", [30, 20], [odds, 1 - odds], initval=[[9, 21], [9, 11]])
        pm.Potential("margin", pt.switch(pt.eq(table[:, 0].sum(), 18), 0, -np.inf))
    expected, corner = stats.hypergeom(50, 18, 30), run_sampler(model).posterior["table"][..., 0, 0]
    assert compute_z_score(corner, expected.mean()) < MAX_Z_SCORE
    assert compute_z_score((corner - expected.mean()) ** 2, expected.var()) < MAX_Z_SCORE


def test_ordered_phases_of_lattice_have_exact_weights():
    with pm.Model() as model:
        spin = 2 * pm.Bernoulli("up", 0.5, shape=(16, 16)) - 1
        bonds = (spin[1:] * spin[:-1]).sum() + (spin[:, 1:] * spin[:, :-1]).sum()
        pm.Potential("energy", 0.6 * bonds + 0.002 * spin.sum())
    total = 2 * run_sampler(model).posterior["up"].values.sum((2, 3)) - 256
    # The bonds are even in the spins, so only the field depends on the phase.
    assert compute_z_score(total > 0, special.expit(0.004 * np.abs(total)).mean()) < MAX_Z_SCORE
