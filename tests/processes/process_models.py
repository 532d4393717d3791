"""Models for the tests of `MarkovProcess`, and functions that evaluate them without compiling."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

import pymc_vb as vb

UNCOMPILED = {"mode": "FAST_COMPILE"}
REPORTS = np.array([1, 0, 2, 3, 1, 2])


def build_sir(reports=REPORTS, population=40, observed_inside=True):
    """Return a chain-binomial SIR with 3 initial cases, in which a fraction `rho` is reported."""
    with pm.Model(coords={"day": range(len(reports))}) as model:
        data = pm.Data("reports", reports, dims="day")
        beta, gamma = pm.LogNormal("beta", -0.5, 0.3), pm.LogNormal("gamma", -1.5, 0.3)
        rho = pm.Beta("rho", 4, 4)

        def advance_state(susceptible, infectious):
            new = pm.Binomial("new", susceptible, -pt.expm1(-beta * infectious / population))
            recovered = pm.Binomial("recovered", infectious, -pt.expm1(-gamma))
            if observed_inside:
                pm.Binomial("y", new, rho, observed=data)
            return {"susceptible": susceptible - new, "infectious": infectious + new - recovered}

        path = vb.MarkovProcess(
            advance_state, {"susceptible": population - 3, "infectious": 3}, dims="day"
        )
        if not observed_inside:
            pm.Binomial("y", path["new"], rho, observed=data)
    return model


def build_observed_removals(removals=(0, 1, 0, 2, 1, 1), final_size=None):
    """Return an SIR whose removals are observed, so that the data update the state."""
    with pm.Model() as model:
        beta = pm.Gamma("beta", 6, 10)

        def advance_state(susceptible, infectious):
            new = pm.Binomial("new", susceptible, -pt.expm1(-beta * infectious / 50))
            removed = pm.Binomial("removed", infectious, 0.3, observed=np.array(removals))
            return {"susceptible": susceptible - new, "infectious": infectious + new - removed}

        path = vb.MarkovProcess(
            advance_state, {"susceptible": 49, "infectious": 1}, steps=len(removals)
        )
        if final_size is not None:
            pm.Potential("final_size", pt.switch(pt.eq(path["new"].sum(), final_size), 0, -np.inf))
    return model


def compute_logps(model, point):
    """Return the elementwise log density of each variable at `point`, by name."""
    function = model.compile_fn(
        model.logp(sum=False, jacobian=False), inputs=model.value_vars, on_unused_input="ignore",
        **UNCOMPILED,
    )  # fmt: skip
    names = [variable.name for variable in [*model.basic_RVs, *model.potentials]]
    return dict(zip(names, function(point), strict=True))


def draw_prior(model, draw_count=1, seed=0):
    """Return joint prior draws of each random variable and `Deterministic`, by name."""
    variables = [*model.basic_RVs, *model.deterministics]
    draws = pm.draw(variables, draw_count, random_seed=seed, **UNCOMPILED)
    return {variable.name: x for variable, x in zip(variables, draws, strict=True)}


def build_posterior(model, draw_count, **values):
    """Return a fit with two chains, in which every draw has `values`."""
    dataset = {}
    for name, value in values.items():
        dims = ("chain", "draw", *model.named_vars_to_dims.get(name, ()))
        dataset[name] = dims, np.tile(value, (2, draw_count // 2, *np.ndim(value) * [1]))
    coords = {dim: list(labels) for dim, labels in model.coords.items() if labels is not None}
    coords |= {"chain": [0, 1], "draw": range(draw_count // 2)}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(dataset, coords)})


def assert_mean_close(draws, expected):
    """Assert that independent `draws` have the `expected` mean, within 4.5 standard errors."""
    draws = np.reshape(draws, (-1, *np.shape(expected)))
    standard_error = draws.std(0) / np.sqrt(len(draws))
    np.testing.assert_array_less(abs(draws.mean(0) - expected), 4.5 * standard_error + 1e-12)
