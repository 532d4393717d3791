"""Steps that are provably not variance bounding, each with a corrected step that is."""

from collections.abc import Callable
from typing import Any

import pymc as pm

from pymc_vb.steps import Langevin, SubMetropolis, UMIDMetropolis, power_proposal


def _propose_narrow(x: Any) -> Any:
    return pm.Normal.dist(0, 0.5)


def _build_cauchy_pair() -> tuple[Any, Any]:
    pm.Cauchy("x", 0, 1)
    return (
        SubMetropolis(proposal=lambda x: pm.Normal.dist(x, 2.4)),
        SubMetropolis(proposal=lambda x: pm.Cauchy.dist(0, 2)),
    )


def _build_independence_pair() -> tuple[Any, Any]:
    pm.Normal("x")
    return SubMetropolis(proposal=_propose_narrow), UMIDMetropolis(
        proposal=_propose_narrow, transitions=1
    )


def _build_power_pair() -> tuple[Any, Any]:
    pm.Exponential("x", 1)
    return SubMetropolis(proposal=power_proposal(3)), SubMetropolis(proposal=power_proposal(2))


def _build_quartic_pair() -> tuple[Any, Any]:
    pm.Potential("quartic", -(pm.Flat("x") ** 4))
    return Langevin(truncate=False, transitions=1), Langevin(transitions=1)


# Each adds its variable to the model in context, and returns the step and its repair.
PAIRS: dict[str, Callable[[], tuple[Any, Any]]] = {
    "Random walk on a Cauchy; Cauchy independence proposal": _build_cauchy_pair,
    "Independence sampler, s = 0.5; its UMID mixture": _build_independence_pair,
    "N(x, x³) on Exp(1); N(x, x²)": _build_power_pair,
    "Tuned MALA on exp(−x⁴); truncated drift": _build_quartic_pair,
}


def sample_with_step(step: Any, model: pm.Model, seed: int, **options: Any) -> Any:
    """Sample four chains of 1,000 draws with `step`. `options` override those of `pm.sample`."""
    quiet_options = {"progressbar": False, "quiet": True, "compute_convergence_checks": False}
    defaults = {"tune": 200, "chains": 4, "cores": 1} | quiet_options
    return pm.sample(step=step, model=model, random_seed=seed, **defaults | options)
