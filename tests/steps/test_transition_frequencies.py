"""Transitions counted through pm.sample, against the exact matrix of each kernel."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_vb import finite
from pymc_vb.steps import Lazy, RandomScan, SubMetropolis, UMIDMetropolis
from tests.steps.running import sample

TARGET = np.array([0.2, 0.3, 0.5])
TABLE = np.array([[0.1, 0.6, 0.3], [0.5, 0.1, 0.4], [0.7, 0.2, 0.1]])
MASS = np.array([0.9, 0.6, 0.3])
DISTANCES = np.abs(np.subtract.outer(range(3), range(3)))

SUB = finite.sub_metropolis(TARGET, MASS[:, None] * TABLE)
WALK = finite.sub_metropolis(TARGET, (DISTANCES <= 1) / 3)
SIGNIFICANCE_LEVEL = 1e-4


def proposal(k):
    return pm.Categorical.dist(pt.as_tensor(TABLE)[k])


def mass(k):
    return pt.as_tensor(MASS)[k]


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Categorical("k", TARGET)
    return model


@pytest.fixture(scope="module")
def sub(model):
    return SubMetropolis(proposal=proposal, mass=mass, model=model)


@pytest.fixture(scope="module")
def walk(model):
    """It proposes -1 and 3, which must be rejected and not redrawn."""
    return SubMetropolis(proposal=lambda k: k + pm.DiscreteUniform.dist(-1, 1), model=model)


def sample_chain(step, model):
    return sample(step, model, 15_000, tune=200)


def count_transitions(idata):
    k, counts = idata.posterior["k"].values[0], np.zeros((3, 3))
    np.add.at(counts, (k[:-1], k[1:]), 1)
    return counts


def compute_p_value(idata, matrix):
    counts = count_transitions(idata)
    expected, possible = counts.sum(1, keepdims=True) * matrix, matrix > 0
    assert not counts[~possible].any()
    chi_square = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    return stats.chi2.sf(chi_square, possible.sum() - 3)


def test_sub_metropolis_matches_matrix(model, sub):
    idata = sample_chain(sub, model)
    assert compute_p_value(idata, SUB) > SIGNIFICANCE_LEVEL
    k = idata.posterior["k"].values[0]
    assert (idata.sample_stats["held"].values[0, 1:] == (k[1:] == k[:-1])).all()


@pytest.mark.full
def test_unsupported_proposal_is_rejected(model, walk):
    assert compute_p_value(sample_chain(walk, model), WALK) > SIGNIFICANCE_LEVEL


def test_state_dependent_holding_is_not_invariant(model):
    class StateDependentHold(SubMetropolis):
        """With probability m(x), make a usual Metropolis-Hastings move by q / m."""

        def step(self, point):
            moved, stats = super().step(point)
            return (moved if self.rng.random() < MASS[point["k"]] else point), stats

    idata = sample_chain(StateDependentHold(proposal=proposal, model=model), model)
    assert compute_p_value(idata, SUB) < 1e-20
    held_matrix = np.diag(1 - MASS) + MASS[:, None] * finite.sub_metropolis(TARGET, TABLE)
    assert compute_p_value(idata, held_matrix) > SIGNIFICANCE_LEVEL
    assert abs(finite.stationary(held_matrix) - TARGET).max() > 0.1


def test_transitions_gives_matrix_power(model):
    idata = sample_chain(
        SubMetropolis(proposal=proposal, mass=mass, transitions=3, model=model), model
    )
    assert compute_p_value(idata, np.linalg.matrix_power(SUB, 3)) > SIGNIFICANCE_LEVEL
    assert (idata.sample_stats["transitions"] == 3).all()


def get_walk_matrix(idata):
    last = idata.sample_stats.isel(chain=0, draw=-1)
    decay = 2 * np.arcsinh(0.5**0.5 / float(last["step_size"] * last["metric_scale"]))
    assert stats.dlaplace.std(decay) == pytest.approx(last["step_size"] * last["metric_scale"])
    return float(last["c"]) * stats.dlaplace.pmf(DISTANCES, decay)


def test_umid_accepts_by_mixture_density(model):
    step = UMIDMetropolis(proposal=proposal, mass=mass, c=0.4, transitions=1, model=model)
    idata = sample_chain(step, model)
    q = 0.6 * MASS[:, None] * TABLE + get_walk_matrix(idata)
    assert compute_p_value(idata, finite.sub_metropolis(TARGET, q)) > SIGNIFICANCE_LEVEL
    assert compute_p_value(idata, SUB) < 1e-20


def test_default_umid_is_reversible_and_dominates_its_walk(model):
    idata = sample_chain(UMIDMetropolis(transitions=1, model=model), model)
    counts, lower_bound = (
        count_transitions(idata),
        finite.sub_metropolis(TARGET, get_walk_matrix(idata)),
    )
    visits = counts.sum(1)
    for i, j in ((0, 1), (0, 2), (1, 2)):
        forward, backward = TARGET[[i, j]] * counts[[i, j], [j, i]] / visits[[i, j]]
        error = np.sqrt(forward**2 / counts[i, j] + backward**2 / counts[j, i])
        assert abs(forward - backward) < 4 * error
    assert (counts / visits[:, None] > lower_bound)[DISTANCES > 0].all()


@pytest.mark.full
@pytest.mark.parametrize(
    ("wrap", "matrix"),
    [
        (lambda sub, walk: Lazy(sub, 0.3), finite.lazy(SUB, 0.3)),
        (lambda sub, walk: Lazy([sub, walk]), finite.lazy(SUB @ WALK)),
        (lambda sub, walk: Lazy.binomial(walk, 2), finite.binomial(WALK, 2)),
        (lambda sub, walk: RandomScan([sub, walk], [1, 3]), 0.25 * SUB + 0.75 * WALK),
        (
            lambda sub, walk: Lazy(RandomScan([Lazy(sub), [walk, sub, walk]]), 0.2),
            finite.lazy((finite.lazy(SUB) + WALK @ SUB @ WALK) / 2, 0.2),
        ),
    ],
    ids=["lazy", "lazy list", "binomial", "random scan", "nested"],
)
def test_wrappers_match_matrices(model, sub, walk, wrap, matrix):
    with model:
        step = wrap(sub, walk)
    idata = sample_chain(step, model)
    assert compute_p_value(idata, matrix) > SIGNIFICANCE_LEVEL
    assert compute_p_value(idata, finite.lazy(matrix, 0.2)) < SIGNIFICANCE_LEVEL
    assert step.reversible == finite.is_reversible(matrix)
