"""SIR models of influenza in a boarding school, 1978. The credit is in data/SOURCES.md."""

# ruff: noqa: E741 (I is the standard symbol of the infectious compartment)

import pandas as pd
import pymc as pm
from pytensor.graph import Variable

import pymc_vb as vb
from benchmarks.datasets import DATA_DIRECTORY

#: Boys at risk.
POPULATION = 763


def load_table() -> pd.DataFrame:
    """Load the number of boys in bed on each day, as the column `reported`."""
    table = pd.read_csv(DATA_DIRECTORY / "boarding_school.csv", parse_dates=["date"])
    return table.set_index("date").rename(columns={"in_bed": "reported"})


def build_stochastic_model(table: pd.DataFrame) -> pm.Model:
    """Return a chain-binomial SIR model, with latent infections and recoveries."""
    with pm.Model(coords={"date": table.index}) as model:
        reported = pm.Data("reported", table["reported"], dims="date")
        beta, gamma, rho = _add_parameters()

        def step(S: Variable, I: Variable) -> dict[str, Variable]:
            infections = pm.Binomial("infections", S, 1 - pm.math.exp(-beta * I / POPULATION))
            recoveries = pm.Binomial("recoveries", I, 1 - pm.math.exp(-gamma))
            I = I + infections - recoveries
            pm.Poisson("reports", rho * I, observed=reported)
            return {"S": S - infections, "I": I}

        vb.MarkovProcess(step, init={"S": POPULATION - 1, "I": 1}, dims="date")
    return model


def build_deterministic_model(table: pd.DataFrame) -> pm.Model:
    """Return the SIR model with each transition at its mean, and overdispersed reports."""
    with pm.Model(coords={"date": table.index}) as model:
        reported = pm.Data("reported", table["reported"], dims="date")
        beta, gamma, rho = _add_parameters()
        noise = pm.HalfNormal("noise", 0.5)

        def step(S: Variable, I: Variable) -> dict[str, Variable]:
            infections = S * (1 - pm.math.exp(-beta * I / POPULATION))
            I = I * pm.math.exp(-gamma) + infections
            pm.NegativeBinomial("reports", mu=rho * I, alpha=noise**-2, observed=reported)
            return {"S": S - infections, "I": I}

        vb.MarkovProcess(step, init={"S": POPULATION - 1.0, "I": 1.0}, dims="date")
    return model


def _add_parameters() -> tuple[Variable, Variable, Variable]:
    """Add the daily transmission and recovery rates, and the fraction of cases in bed."""
    beta, gamma = pm.LogNormal("beta", 0.5, 0.5), pm.LogNormal("gamma", -0.7, 0.5)
    pm.Deterministic("R0", beta / (1 - pm.math.exp(-gamma)))
    return beta, gamma, pm.Beta("rho", 8, 2)
