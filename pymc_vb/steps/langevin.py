"""The Metropolis-adjusted Langevin algorithm, with a truncated drift."""

from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pytensor.graph import Variable

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.metropolis import LangevinKernel
from pymc_vb.adaptation.settings import Settings
from pymc_vb.core.arguments import check_between
from pymc_vb.core.compiled import Indices
from pymc_vb.steps.metropolis_step import TUNING_STATS, MetropolisStep

_OPTIMAL_ACCEPTANCE = 0.574  # Roberts and Rosenthal (1998)


class Langevin(MetropolisStep):
    """Preconditioned MALA, whose drift is truncated so that its proposal is UMID.

    In the metric's whitened coordinates it proposes from N(x + δ²g/2, δ²), where g is the
    gradient of the log density, rescaled if its norm exceeds a bound. Without the bound, the
    acceptance rate tends to 0 in tails that are lighter than a Gaussian's. If warm-up finds that
    the scale depends on the position, as in a funnel, it adds single-coordinate moves.

    Parameters
    ----------
    vars : variable or list of variables, optional
        Continuous variables. All of the model's by default.
    truncate : bool or float, default True
        The bound on the whitened gradient's norm. True is 2(√d + 1) in d dimensions, over twice
        its typical norm. False gives plain MALA.
    step_size : float, optional
        δ. Tuned by default. A fixed value, or `truncate=False`, disables single-coordinate moves.
    metric : {"auto", "diagonal", "low_rank", "dense"} or array_like, default "auto"
        The kind of covariance to learn, or fixed variances or a fixed covariance matrix for the
        unconstrained coordinates.
    target_accept : float, default 0.574
        The target acceptance rate of δ's adaptation.
    transitions : int, optional
        Transitions in each stored draw. By default, warm-up maximises the estimated ESS per second.
    blas_threads : int, default 1
        The maximum number of BLAS threads for each chain.
    model : Model, optional
    rng : seed or Generator, optional
        Replaced by `pm.sample`, whose `random_seed` fixes the draws.

    Attributes
    ----------
    reversible : bool
        True.

    References
    ----------
    Roberts and Tweedie (1996). Exponential convergence of Langevin distributions and their
    discrete approximations. *Bernoulli* 2.

    Roberts and Rosenthal (2008). Variance bounding Markov chains, Corollary 13.
    """

    name = "langevin"

    def __init__(
        self,
        vars: Any = None,
        *,
        truncate: bool | float = True,
        step_size: float | None = None,
        metric: str | ArrayLike = "auto",
        target_accept: float | None = None,
        transitions: int | None = None,
        blas_threads: int = 1,
        model: pm.Model | None = None,
        rng: Any = None,
    ) -> None:
        if not isinstance(truncate, bool):
            check_between("truncate", truncate, 0)
        self.truncate = truncate
        accept = _OPTIMAL_ACCEPTANCE if target_accept is None else target_accept
        settings = Settings(
            step_size=step_size, metric=metric, target_accept=accept, transitions=transitions
        )
        super().__init__(vars, model, rng, settings, True, TUNING_STATS, blas_threads=blas_threads)

    def get_default_variables(self, model: pm.Model) -> list[Variable]:
        """Return the continuous value variables of `model`, or all if none is continuous."""
        return model.continuous_value_vars or model.value_vars

    def bind_model(self, model: pm.Model) -> list[Variable]:
        """Compile the density of `model`, require a gradient, and return the value variables."""
        variables = super().bind_model(model)
        if discrete_names := [b.name for b in self.density.layout.blocks if b.dtype.kind != "f"]:
            raise ValueError(
                f"Langevin uses the gradient, so it cannot move the discrete {discrete_names}. "
                "Leave them out of `vars`, or use UMIDMetropolis."
            )
        if not self.density.target.has_gradient:
            raise ValueError(
                "Langevin needs the model's gradient, and one of its Ops has none. "
                "Use UMIDMetropolis, which needs no gradient."
            )
        return variables

    def make_kernel(self, context: WarmupContext, angles: Indices) -> LangevinKernel:
        """Return a new kernel for the chain of `context`."""
        default_bound = 2 * (np.sqrt(context.dimension) + 1)
        bound = default_bound if self.truncate is True else self.truncate or np.inf
        return LangevinKernel(context, angles, float(bound))
