"""Time-series SIR (TSIR) models of measles in London, in two-week steps."""

# ruff: noqa: E741 (I is the standard symbol of the infectious compartment)

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph import Variable

import pymc_vb as vb
from notebooks import epidemic
from notebooks.epidemic.data import STEPS_PER_YEAR

#: People in London in 1955, to two digits. It sets the scale of beta and of the prior of S.
POPULATION = 3.3e6
#: Imported cases in a step, which keep the mean number of new cases positive.
IMPORT_COUNT = 0.5


def load_table(start: str, end: str) -> pd.DataFrame:
    """Load each step's `reported` cases, `births` of four years earlier, and `season` index."""
    panel = epidemic.prepare_panel(
        *epidemic.load_measles(), start=start, end=end, suspect=epidemic.get_suspect_counts()
    )
    dates = panel.get_dates()
    columns = {
        "reported": panel.cases["London"],
        "births": panel.compute_entrants()[:, panel.towns.get_loc("London")],
        "season": (dates.day_of_year.to_numpy(int) - 1) * STEPS_PER_YEAR // 366,
    }
    return pd.DataFrame(columns, dates)


def build_stochastic_model(table: pd.DataFrame) -> pm.Model:
    """Return the TSIR model with latent true cases, of which a fraction is reported."""
    with pm.Model(coords={"date": table.index}) as model:
        inputs = {name: pm.Data(name, table[name].to_numpy(), dims="date") for name in table}
        reported = inputs.pop("reported")
        beta, alpha, rho, noise = _add_parameters()

        def step(S: Variable, I: Variable, births: Variable, season: Variable) -> dict:
            sources = I + IMPORT_COUNT
            mean = beta[season] * S / POPULATION * sources**alpha
            cases = pm.NegativeBinomial("cases", mu=mean, alpha=1 / (1 / sources + noise**2))
            pm.Binomial("reports", cases, rho, observed=reported)
            return {"S": S + births - cases, "I": cases}

        vb.MarkovProcess(step, init=_create_initial_state(), dims="date", inputs=inputs)
    return model


def build_deterministic_model(table: pd.DataFrame) -> pm.Model:
    """Return the TSIR model with no latent path: the true cases are the reports over rho."""
    with pm.Model(coords={"date": table.index}) as model:
        inputs = {name: pm.Data(name, table[name].to_numpy(), dims="date") for name in table}
        reported = inputs.pop("reported")
        beta, alpha, rho, noise = _add_parameters()

        def step(S: Variable, I: Variable, births: Variable, season: Variable) -> dict:
            sources = I + IMPORT_COUNT
            mean = rho * beta[season] * S / POPULATION * sources**alpha
            shape = 1 / (1 / sources + noise**2)
            cases = pm.NegativeBinomial("reports", mu=mean, alpha=shape, observed=reported) / rho
            return {"S": S + births - cases, "I": cases}

        vb.MarkovProcess(step, init=_create_initial_state(), dims="date", inputs=inputs)
    return model


def _add_parameters() -> tuple[Variable, Variable, Variable, Variable]:
    """Add the seasonal transmission rates, mixing exponent, reporting rate and noise scale."""
    level, spread = pm.Normal("level", np.log(25), 0.5), pm.HalfNormal("spread", 0.3)
    beta = pm.math.exp(pm.Normal("log_beta", level, spread, shape=STEPS_PER_YEAR))
    alpha, rho = pm.Normal("alpha", 0.97, 0.02), pm.Beta("rho", 10, 10)
    return beta, alpha, rho, pm.HalfNormal("noise", 0.5)


def _create_initial_state() -> dict[str, Variable]:
    """Return the priors of the susceptibles and the cases before the first step."""
    return {
        "S": pm.LogNormal.dist(np.log(0.05 * POPULATION), 0.3),
        "I": pm.LogNormal.dist(np.log(1000), 1.5),
    }
