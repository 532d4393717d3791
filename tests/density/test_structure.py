"""The dependence structure from the graph, compared with brute force on random graphs."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.dist_math import check_parameters
from scipy import sparse

from pymc_vb.core.colouring import colour_rows
from pymc_vb.density.density import Density
from pymc_vb.density.dependence import Trace
from pymc_vb.density.structure import TermStructure
from tests.steps.tempering import BlackBox

SIZE = 6

# Each takes two vectors of length SIZE to another.
OPERATIONS = [
    lambda a, b, rng: a * b + 1,
    lambda a, b, rng: a * rng.integers(0, 2, SIZE) + pt.tanh(b),
    lambda a, b, rng: pt.switch(a > 0.2, b, 0),
    lambda a, b, rng: a[rng.integers(0, SIZE, SIZE)] - b[::-1],
    lambda a, b, rng: pt.concatenate([a[2:], b[:2]]),
    lambda a, b, rng: pt.inc_subtensor(a[rng.integers(0, SIZE, 4)], b[:4]),
    lambda a, b, rng: pt.set_subtensor(a[1::2], b[:3]),
    lambda a, b, rng: (a.reshape((2, 3)).T * b[:2]).ravel(),
    lambda a, b, rng: pt.repeat(a.reshape((3, 2)).sum(1), 2) + b,
    lambda a, b, rng: pt.stack([a, b]).max(0),
    lambda a, b, rng: pt.stack([a, b])[(a > b).astype(int), np.arange(SIZE)],
    lambda a, b, rng: a[(b > 0).astype(int) * 3],
    lambda a, b, rng: (a.reshape((3, 2)) @ rng.normal(size=(2, 2))).ravel(),
    lambda a, b, rng: check_parameters(a, (b**2 >= 0).all()),
    lambda a, b, rng: pt.logsumexp(pt.stack([a, b], -1), -1),
    lambda a, b, rng: pt.broadcast_to(a[:, None], (SIZE, 2))[:, 1] * pt.ones_like(b),
    lambda a, b, rng: pt.stack([a[i] for i in rng.permutation(SIZE)]),
    lambda a, b, rng: a[np.arange(SIZE) % 2 == 0].sum() + b,
    lambda a, b, rng: a.reshape((2, 3)).cumsum(rng.integers(2)).ravel(),
    lambda a, b, rng: np.diag(rng.normal(size=SIZE - 1), 1) @ a + b @ np.eye(SIZE, k=-2),
    lambda a, b, rng: pt.cumsum(a) if rng.random() < 0.3 else pt.sort(b),
]


def build_random_structure(rng):
    inputs = [pt.tensor(name, shape=(SIZE,)) for name in "xy"]
    arrays = list(inputs)
    for _ in range(rng.integers(1, 6)):
        a, b = (arrays[i] for i in rng.integers(len(arrays), size=2))
        arrays.append(OPERATIONS[rng.integers(len(OPERATIONS))](a, b, rng))
    total = 2 * (arrays[-1].sum() - (arrays[-2] > 0).sum()) - arrays[-2] @ arrays[-1] / 3
    given = {x: Trace.from_variable(x.name, (SIZE,)) for x in inputs}
    return inputs, total, TermStructure({total: total}, given)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 8))]
)
def test_terms_add_up_and_no_dependence_is_missed(seed):
    rng, sparse_count = np.random.default_rng(seed), 0
    for _ in range(12):
        inputs, total, structure = build_random_structure(rng)
        flat = pt.concatenate([term.ravel() for term in structure.terms])
        terms = pytensor.function(inputs, [flat, total], "FAST_COMPILE", on_unused_input="ignore")
        for k, name in enumerate("xy"):
            if name in structure.coupled:
                continue
            incidence = structure.build_incidence(name, SIZE).toarray()
            sparse_count += incidence.mean() < 0.5
            for i in list(range(SIZE)) * 6:
                values = rng.normal(size=(2, SIZE)) * (rng.random((2, SIZE)) < 0.8)
                before, expected = terms(*values)
                values[k, i] = 3 * rng.normal()
                assert before.sum() == pytest.approx(expected)
                assert not ((terms(*values)[0] != before) & ~incidence[i]).any()
    assert sparse_count >= 10  # a full incidence matrix would pass the other assertions


@pytest.mark.parametrize("seed", range(5))
def test_rows_of_one_colour_share_no_column(seed):
    incidence = sparse.random_array((60, 90), density=0.04, rng=seed, format="csr").astype(bool)
    colours = colour_rows(incidence, 4)
    assert 0 < colours.max() < 4
    for c in range(4):
        assert incidence[colours == c].sum(0).max(initial=0) <= 1


def get_model_structure(model):
    return Density(model, model.value_vars, structured=True).target.structure


def test_lattice_has_two_colours():
    with pm.Model() as model:
        spin = pm.Bernoulli("spin", 0.5, shape=(30, 30))
        equal_count = pt.eq(spin[1:], spin[:-1]).sum() + pt.eq(spin[:, 1:], spin[:, :-1]).sum()
        pm.Potential("coupling", pm.Normal("strength") * equal_count)
    structure = get_model_structure(model)
    assert np.diff(structure.sweep_plan.group_starts).tolist() == [450, 450]
    assert structure.planned.size == 900


def get_incidence(build_terms, shape):
    x = pt.tensor("x", shape=shape)
    terms = build_terms(x)
    structure = TermStructure({terms: terms}, {x: Trace.from_variable("x", shape)})
    return structure.build_incidence("x", np.prod(shape)).toarray()


def test_banded_matrix_gives_its_own_pattern():
    band = 0.5 * np.eye(40, k=-1) + 0.3 * np.eye(40, k=-3)
    np.testing.assert_array_equal(get_incidence(lambda x: band @ x, (40,)), band.T != 0)
    np.testing.assert_array_equal(get_incidence(lambda x: x @ band, (40,)), band != 0)


def test_cumulative_sum_depends_on_earlier_entries_of_its_row():
    expected = np.kron(np.eye(30), np.tri(4).T)
    np.testing.assert_array_equal(get_incidence(lambda x: x.cumsum(1), (30, 4)), expected)


def test_unknown_op_couples_all_entries():
    with pm.Model() as model:
        pm.Potential("box", BlackBox(np.sum)(pm.Bernoulli("flag", 0.5, shape=20)))
    assert not get_model_structure(model).planned.size


def test_new_data_can_change_the_structure():
    with pm.Model() as model:
        index, flag = pm.Data("index", np.arange(8)), pm.Bernoulli("flag", 0.5, shape=8)
        pm.Potential("pairs", 1.0 * flag * flag[index])
        density = Density(model, model.value_vars, structured=True)
        assert np.diff(density.target.structure.sweep_plan.group_starts).tolist() == [8]
        pm.set_data({"index": (np.arange(8) + 4) % 8})
    density.reload_data()
    assert np.diff(density.target.structure.sweep_plan.group_starts).tolist()[:2] == [4, 4]
