"""The relaxed density matches PyMC's at integers, and is refused where counts must be integers."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special

from pymc_vb.density.relaxation import can_relax, relax_graph
from pymc_vb.density.variables import get_logp_factors
from pymc_vb.density.vectorisation import make_array_function
from tests.density.compiled_graphs import CompiledModel, build_scan

SIZE = 20
MODE = pytensor.Mode("py", "minimum_compile")
LOG_GAMMA_ERROR = 0.006


def add_chain_binomial(counts, rate):
    remaining = 400 - pt.cumsum(counts) + counts
    pm.Potential("exits", pm.logp(pm.Binomial.dist(remaining, -pt.expm1(-0.05 * rate)), counts))


def add_renewal(counts, rate):
    history = pt.concatenate([[5], counts[:-1]])
    mean = rate * (np.tri(SIZE) / SIZE @ history) + 1
    pm.Potential("offspring", pm.logp(pm.Poisson.dist(mean), counts).sum())


def add_overdispersion(counts, rate):
    pm.Potential("cases", pm.logp(pm.NegativeBinomial.dist(mu=5, alpha=0.2 * rate), counts))


def add_rearrangements(counts, rate):
    padded = pt.set_subtensor(pt.ones(SIZE + 1, "int64")[1:], counts)
    totals = pt.stack([padded[:5].sum(), counts.reshape((2, -1)).sum(1)[1]]).astype("int32")
    value = totals.type()
    (totals,) = pytensor.OpFromGraph([value], [value + 1])(totals, return_list=True)
    pm.Binomial("y", totals, pt.exp(-rate), observed=[1, 0])


def build_model(add_terms):
    with pm.Model() as model:
        counts = pm.DiscreteUniform("counts", 0, 50, shape=SIZE, initval=np.full(SIZE, 4))
        add_terms(counts, pm.LogNormal("rate"))
    return model


@pytest.mark.parametrize(
    "add_terms", [add_chain_binomial, add_renewal, add_overdispersion, add_rearrangements]
)
def test_relaxed_density_matches_pymc(add_terms):
    model, real = build_model(add_terms), pt.tensor(shape=(SIZE,))
    (counts, log_rate), logp = model.value_vars, model.logp()
    (relaxed,), (is_smooth,) = relax_graph([logp], {counts: real}, [log_rate])
    exact = pytensor.function([counts, log_rate], logp, mode=MODE)
    compute = pytensor.function([real, log_rate], [relaxed, pt.grad(relaxed, real)], mode=MODE)
    rng = np.random.default_rng(0)
    assert is_smooth
    for mean in (0.5, 3, 15):
        values, parameter = rng.poisson(mean, SIZE), rng.normal()
        tolerance = 3 * LOG_GAMMA_ERROR * SIZE / (1 + mean**2)
        assert compute(values, parameter)[0] == pytest.approx(
            exact(values, parameter), abs=tolerance
        )
    # Beyond the support too, the gradient is that of the value.
    values, offset = rng.uniform(0.5, 9, SIZE), 1e-6 * rng.normal(size=SIZE)
    values[-1] = -1.5 if add_terms is not add_overdispersion else 0.1
    change = compute(values + offset, 0.3)[0] - compute(values - offset, 0.3)[0]
    assert change == pytest.approx(2 * offset @ compute(values, 0.3)[1], rel=1e-5)


def accumulate_counts(counts):
    return build_scan(lambda count, total: total // 2 + count, [counts], [pt.zeros((), "int64")])


@pytest.mark.parametrize(
    ("compute_mean", "expected"),
    [
        (lambda counts: pt.sqrt(counts), True),
        (lambda counts: pt.arange(51.0)[counts], False),
        (lambda counts: pt.arange(SIZE) < counts, False),
        (lambda counts: pt.where(counts > 3, 1.0, 2.0), False),
        (lambda counts: pt.ones_like(counts), False),
        (lambda counts: counts & 1, False),
        (accumulate_counts, False),
    ],
)
def test_only_smooth_uses_of_counts_are_relaxed(compute_mean, expected):
    model = build_model(
        lambda counts, rate: pm.Normal("y", compute_mean(counts), rate, observed=np.ones(SIZE))
    )
    assert can_relax(model.value_vars[0], get_logp_factors(model), [True] * 3) == expected


def test_tabulated_log_gamma_matches_scipy():
    arguments = np.r_[-3:5, 1020:1030, 10 ** np.arange(4, 16)].astype(float)
    actual = make_array_function("integer_gammaln")(arguments)
    np.testing.assert_allclose(actual, special.gammaln(arguments), rtol=1e-15)


def test_density_with_tabulated_factorials_matches_pymc():
    compiled = CompiledModel(build_model(add_chain_binomial), jit=False)
    assert "integer_gammaln" in [getattr(op, "function", None) for op in compiled.ops]
    compiled.assert_matches_pymc()
