"""The compiled log density and gradient of every PyMC distribution are PyMC's own."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from tests.density.compiled_graphs import CompiledModel

SIZE = 120  # long enough for vectorised functions
REAL = np.random.default_rng(0).normal(size=SIZE)
POSITIVE, UNIT, COUNT = np.exp(REAL), 1 / (1 + np.exp(REAL)), np.arange(SIZE) % 4
ROWS, COUNT_ROWS = REAL.reshape(-1, 3), np.c_[COUNT, 3 - COUNT, np.ones(SIZE, int)]
ADJACENCY = 1 - np.eye(3, dtype=int)

# The observed values and the arguments of each distribution. A string names a parameter that
# `make_parameters` defines. With no observed values, the variable is free.
CASES = {
    "AR": (REAL, dict(rho="real3", sigma="scalar", init_dist=pm.Normal.dist(shape=3))),
    "AsymmetricLaplace": (REAL, dict(kappa="positive", mu="real", b="scalar")),
    "Bernoulli": (COUNT % 2, dict(p="unit")),
    "Beta": (UNIT, dict(alpha="positive", beta="scalar")),
    "BetaBinomial": (COUNT, dict(n=4, alpha="positive", beta="scalar")),
    "Binomial": (COUNT, dict(n=4, p="unit")),
    "CAR": (ROWS[0], dict(mu="real3", W=ADJACENCY, alpha=0.5, tau="scalar")),
    "Categorical": (COUNT % 3, dict(p="simplex")),
    "Cauchy": (REAL, dict(alpha="real", beta="positive")),
    "Censored": (REAL.clip(-1, 1), dict(dist="normal", lower=-1, upper=1)),
    "ChiSquared": (POSITIVE, dict(nu="positive")),
    "CustomDist": (POSITIVE, dict(dist=lambda size: pt.exp(pm.Normal.dist(size=size)))),
    "DiracDelta": (np.ones(SIZE), dict(c=1.0)),
    "Dirichlet": (None, dict(a="positive3")),
    "DirichletMultinomial": (COUNT_ROWS, dict(n=4, a="positive3")),
    "DiscreteUniform": (COUNT, dict(lower=0, upper=4)),
    "DiscreteWeibull": (COUNT, dict(q="unit", beta="scalar")),
    "EulerMaruyama": (
        REAL,
        dict(dt=0.5, sde_fn=lambda x, a: (-a * x, a), sde_pars="tuple", init_dist=pm.Normal.dist()),
    ),
    "ExGaussian": (REAL, dict(mu="real", sigma="scalar", nu="positive")),
    "Exponential": (POSITIVE, dict(lam="positive")),
    "Flat": (None, {}),
    "GARCH11": (REAL, dict(omega="scalar", alpha_1=0.2, beta_1=0.3, initial_vol="scalar")),
    "Gamma": (POSITIVE, dict(alpha="positive", beta="scalar")),
    "GaussianRandomWalk": (REAL, dict(sigma="scalar", init_dist=pm.Normal.dist())),
    "Geometric": (COUNT + 1, dict(p="unit")),
    "Gumbel": (REAL, dict(mu="real", beta="positive")),
    "HalfCauchy": (POSITIVE, dict(beta="positive")),
    "HalfFlat": (None, {}),
    "HalfNormal": (POSITIVE, dict(sigma="positive")),
    "HalfStudentT": (POSITIVE, dict(nu="positive", sigma="scalar")),
    "HurdleGamma": (COUNT * 1.0, dict(psi="unit", alpha="positive", beta="scalar")),
    "HurdleLogNormal": (COUNT * 1.0, dict(psi="unit", mu="real", sigma="scalar")),
    "HurdleNegativeBinomial": (COUNT, dict(psi="unit", mu="positive", alpha=2.0)),
    "HurdlePoisson": (COUNT, dict(psi="unit", mu="positive")),
    "HyperGeometric": (COUNT, dict(N=12, k=5, n=4)),
    "ICAR": (None, dict(W=ADJACENCY, sigma="scalar")),
    "Interpolated": (None, dict(x_points=np.arange(4.0), pdf_points=np.array([1, 3, 2, 1.0]))),
    "InverseGamma": (POSITIVE, dict(alpha="positive", beta="scalar")),
    "KroneckerNormal": (REAL[:9], dict(mu=np.zeros(9), covs="covariances", sigma="scalar")),
    "Kumaraswamy": (UNIT, dict(a="positive", b="scalar")),
    "LKJCholeskyCov": (None, dict(n=3, eta=2.0, sd_dist=pm.Exponential.dist(1, shape=3))),
    "LKJCorr": (None, dict(n=3, eta=2.0)),
    "Laplace": (REAL, dict(mu="real", b="positive")),
    "LogNormal": (POSITIVE, dict(mu="real", sigma="positive")),
    "Logistic": (REAL, dict(mu="real", s="positive")),
    "LogitNormal": (UNIT, dict(mu="real", sigma="positive")),
    "MatrixNormal": (ROWS[:3], dict(mu=ROWS[3:6], rowcov="covariance", colcov="covariance")),
    "Mixture": (REAL, dict(w=[0.3, 0.7], comp_dists="components")),
    "Moyal": (REAL, dict(mu="real", sigma="positive")),
    "Multinomial": (COUNT_ROWS, dict(n=4, p="simplex")),
    "MvGaussianRandomWalk": (ROWS, dict(mu="real3", cov="covariance", init_dist="normal3")),
    "MvNormal": (ROWS, dict(mu="real3", cov="covariance")),
    "MvStudentT": (ROWS, dict(nu="scalar", mu="real3", scale="covariance")),
    "MvStudentTRandomWalk": (
        ROWS, dict(nu="scalar", mu="real3", scale="covariance", init_dist="normal3"),
    ),
    "NegativeBinomial": (COUNT, dict(mu="positive", alpha="scalar")),
    "Normal": (REAL, dict(mu="real", sigma="positive")),
    "NormalMixture": (REAL, dict(w="simplex", mu="real3", sigma="positive3")),
    "OrderedLogistic": (COUNT, dict(eta="real", cutpoints=np.arange(3.0))),
    "OrderedMultinomial": (COUNT_ROWS, dict(eta="real", cutpoints=np.arange(2.0), n=4)),
    "OrderedProbit": (COUNT, dict(eta="real", cutpoints=np.arange(3.0))),
    "Pareto": (1 + POSITIVE, dict(alpha="positive", m="unit")),
    "Poisson": (COUNT, dict(mu="positive")),
    "RandomWalk": (REAL, dict(init_dist=pm.Normal.dist(), innovation_dist="laplace")),
    "Rice": (POSITIVE, dict(nu="positive", sigma="scalar")),
    "SkewNormal": (REAL, dict(mu="real", sigma="scalar", alpha="real")),
    "SkewStudentT": (REAL, dict(a="positive", b=2.0, mu="real", sigma="scalar")),
    "StickBreakingWeights": (None, dict(alpha="scalar", K=3)),
    "StudentT": (REAL, dict(nu="positive", mu="real", sigma="scalar")),
    "Triangular": (UNIT, dict(lower=0, c="unit", upper=1)),
    "Truncated": (UNIT, dict(dist="logistic", lower=0, upper=1)),
    "TruncatedNormal": (UNIT, dict(mu="real", sigma="scalar", lower=0, upper=1)),
    "Uniform": (-UNIT, dict(lower=-1, upper="positive")),
    "VonMises": (UNIT, dict(mu="real", kappa="positive")),
    "Wald": (POSITIVE, dict(mu="positive", lam="scalar")),
    "Weibull": (POSITIVE, dict(alpha="scalar", beta="positive")),
    "Wishart": (None, dict(nu=5, V=np.eye(3))),
    "ZeroInflatedBinomial": (COUNT, dict(psi="unit", n=4, p="unit")),
    "ZeroInflatedNegativeBinomial": (COUNT, dict(psi="unit", mu="positive", alpha="scalar")),
    "ZeroInflatedPoisson": (COUNT, dict(psi="unit", mu="positive")),
    "ZeroSumNormal": (None, dict(sigma="scalar", shape=4)),
}  # fmt: skip
EXCLUDED = {
    *("Continuous", "Discrete", "Distribution", "SymbolicRandomVariable"),  # base classes
    *("DensityDist", "Lognormal", "WishartBartlett"),  # other names for a distribution above
    "PolyaGamma",  # needs an optional package
    "Simulator",  # has a random log density, which is rejected
}
DEFAULT_GROUP = ["Bernoulli", "MvNormal", "NegativeBinomial", "StudentT", "Weibull"]
GROUP_COUNT = 12
FULL_GROUPS = [sorted(set(CASES) - set(DEFAULT_GROUP))[i::GROUP_COUNT] for i in range(GROUP_COUNT)]


def make_parameters():
    real3, scalar = pm.Normal("real3", shape=3), pm.LogNormal("scalar", 0, 0.3)
    real = real3[0] * np.cos(np.arange(SIZE)) + real3[1]
    covariance = pt.diag(pt.exp(real3)) + scalar
    return dict(
        real=real, positive=pt.exp(real), unit=pt.sigmoid(real), scalar=scalar, tuple=(scalar,),
        real3=real3, positive3=pt.exp(real3), simplex=pt.special.softmax(real3, axis=0),
        covariance=covariance, covariances=[covariance] * 2, normal=pm.Normal.dist(real),
        normal3=pm.MvNormal.dist(real3, np.eye(3)), logistic=pm.Logistic.dist(real),
        laplace=pm.Laplace.dist(0, scalar),
        components=[pm.Normal.dist(real), pm.Laplace.dist(real, scalar)],
    )  # fmt: skip


def test_every_distribution_has_a_case():
    assert set(pm.distributions.__all__) <= set(CASES) | EXCLUDED


@pytest.mark.parametrize(
    ("names", "jit"),
    [
        (DEFAULT_GROUP, False),
        pytest.param(DEFAULT_GROUP, True, marks=pytest.mark.full),
        *(pytest.param(group, False, marks=pytest.mark.full) for group in FULL_GROUPS),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else None,
)
def test_distributions_match_pymc(names, jit):
    with pm.Model() as model:
        parameters = make_parameters()
        for name in names:
            observed, arguments = CASES[name]
            arguments = {k: parameters[v] if type(v) is str else v for k, v in arguments.items()}
            getattr(pm, name)(name, **arguments, observed=observed)
    compiled = CompiledModel(model, jit=jit)
    assert compiled.has_gradient
    compiled.assert_matches_pymc()
