"""Metropolis-Hastings with a uniformly minorised increment distribution."""

from collections.abc import Callable
from typing import Any

import pymc as pm
from numpy.typing import ArrayLike

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.metropolis import LearnedKernel, MetropolisKernel, UserProposalKernel
from pymc_vb.adaptation.settings import Settings
from pymc_vb.core.arguments import check_between
from pymc_vb.core.compiled import Indices
from pymc_vb.density.proposal import check_proposal
from pymc_vb.steps.emulated_chain import EmulatedChain
from pymc_vb.steps.metropolis_step import TUNING_STATS, MetropolisChain, MetropolisStep
from pymc_vb.warmup.emulated import find_emulation_incompatibility

_DEFAULT_WALK_WEIGHT = 0.1  # the spectral gap is at least this fraction of the walk's


class UMIDMetropolis(MetropolisStep):
    """A proposal mixed with a random walk, and accepted by the density of the mixture.

    Hence q(x, y) ≥ c · s(y − x) for an MT-good s, and the spectral gap is at least c times the
    walk's, for any proposal. If `proposal` is None, warm-up fits one: a mixture of Crank-Nicolson
    moves about a Student-t, which become independent draws if its fit is accurate, and
    single-coordinate moves, whose weight increases otherwise. It uses no gradient.
    For a model with a Python Op, it learns a delayed-acceptance transition on an emulator.

    Parameters
    ----------
    vars : variable or list of variables, optional
        Continuous or discrete variables. All free variables by default.
    proposal, mass, space : optional
        As for `SubMetropolis`. The walk is always in the unconstrained space.
    c : float, default 0.1
        The weight of the walk, between 0 and 1.
    step_size : float, optional
        The walk's standard deviation, in units of the metric. Tuned by default.
    metric : {"auto", "diagonal", "low_rank", "dense"} or array_like, default "auto"
        The kind of covariance to learn, or fixed variances or a fixed covariance matrix for the
        unconstrained continuous coordinates.
    target_accept : float, default 0.3
        The target acceptance rate of step size adaptation.
    transitions : int, optional
        Transitions in each stored draw. By default, warm-up maximises the estimated ESS per second.
    blas_threads : int, default 1
        The maximum number of BLAS threads for each chain.
    model : Model, optional
    rng : seed or Generator, optional
        Replaced by `pm.sample`, whose `random_seed` fixes the draws.

    Attributes
    ----------
    c : float
        Also recorded as a stat.
    reversible : bool
        True.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, Corollaries 11 and 12.

    Grumitt, Karamanis and Seljak (2024). Sequential Kalman tuning of the t-preconditioned
    Crank-Nicolson algorithm.
    """

    name = "umid_metropolis"

    def __init__(
        self,
        vars: Any = None,
        *,
        proposal: Callable[..., Any] | None = None,
        mass: float | Callable[..., Any] | None = None,
        space: str = "natural",
        c: float = _DEFAULT_WALK_WEIGHT,
        step_size: float | None = None,
        metric: str | ArrayLike = "auto",
        target_accept: float | None = None,
        transitions: int | None = None,
        blas_threads: int = 1,
        model: pm.Model | None = None,
        rng: Any = None,
    ) -> None:
        check_between("c", c, 0, 1)
        self.c = _DEFAULT_WALK_WEIGHT if c is None else float(c)
        tuning = TUNING_STATS
        if proposal is not None:
            check_proposal(proposal, mass, space)
            self.given_proposal = proposal, mass, space, False
        elif mass is not None or space != "natural":
            raise ValueError("mass and space describe a proposal. Give one, or leave them out.")
        else:
            tuning += ("renewal", "freedom")
        settings = Settings(
            step_size=step_size, metric=metric, target_accept=target_accept, transitions=transitions
        )
        super().__init__(vars, model, rng, settings, False, tuning, {"c": self.c}, blas_threads)

    def make_kernel(self, context: WarmupContext, angles: Indices) -> MetropolisKernel:
        """Return a new kernel for the chain of `context`."""
        if self.proposal:
            return UserProposalKernel(context, angles, self.proposal.packed, self.c)
        return LearnedKernel(context, angles, self.c)

    def get_chain_class(self, context: WarmupContext) -> type[MetropolisChain]:
        """Return `EmulatedChain` if `context` has an emulable Python Op, else `MetropolisChain`."""
        is_emulated = context.target.calls_python and not (
            self.proposal or find_emulation_incompatibility(context)
        )
        return EmulatedChain if is_emulated else MetropolisChain
