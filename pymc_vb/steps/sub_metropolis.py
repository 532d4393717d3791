"""Metropolis-Hastings with any proposal, which may have a total mass below one."""

from collections.abc import Callable
from typing import Any

import pymc as pm

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.metropolis import UserProposalKernel
from pymc_vb.adaptation.settings import Settings
from pymc_vb.core.arguments import check_between
from pymc_vb.core.compiled import Indices
from pymc_vb.density.proposal import CompiledProposal, check_proposal
from pymc_vb.steps.metropolis_step import MetropolisStep


class SubMetropolis(MetropolisStep):
    """The sub-Metropolis-Hastings kernel M_q, for a proposal written as a PyMC distribution.

    It proposes y from q(x, ·) = mass(x) · proposal(x), and accepts it with probability
    min(1, π(y) q(y, x) / (π(x) q(x, y))). It has no tuned parameters.

    Parameters
    ----------
    vars : variable or list of variables, optional
        Continuous or discrete variables, which are updated jointly. All free variables by default.
    proposal : callable
        Maps the current value, a symbolic tensor, to a PyMC distribution of the same shape. Its
        sampler and density are both compiled from the result. With several variables, a function of
        one argument is applied to each; otherwise it takes them all, in the order of `vars`, and
        returns a distribution for each. Other model variables that it refers to have their
        current values. A draw outside the support is rejected.
    mass : float or callable, optional
        The probability of making a proposal, in [0, 1], or a function that gives it from all the
        step's variables. 1 by default.
    space : {"natural", "unconstrained"}, default "natural"
        The space of x: the scale on which the variable was declared, or PyMC's transformed
        scale, such as the log of a positive variable.
    transitions : int, default 1
        Transitions in each stored draw.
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
    Roberts and Rosenthal (2008). Variance bounding Markov chains, section 6.

    Examples
    --------
    >>> with pm.Model():
    ...     x = pm.Normal("x")
    ...     idata = pm.sample(step=vb.SubMetropolis(proposal=lambda x: pm.Gumbel.dist(0.5 * x, 1)))
    """

    name = "sub_metropolis"
    default_tune_steps = None  # warm-up is only a burn-in, so PyMC's default length applies
    proposal: CompiledProposal

    def __init__(
        self,
        vars: Any = None,
        *,
        proposal: Callable[..., Any],
        mass: float | Callable[..., Any] | None = None,
        space: str = "natural",
        transitions: int = 1,
        blas_threads: int = 1,
        model: pm.Model | None = None,
        rng: Any = None,
    ) -> None:
        check_proposal(proposal, mass, space)
        self.given_proposal = proposal, mass, space, True
        settings = Settings(transitions=1 if transitions is None else transitions)
        super().__init__(vars, model, rng, settings, gradient=False, blas_threads=blas_threads)

    def make_kernel(self, context: WarmupContext, angles: Indices) -> UserProposalKernel:
        """Return a new kernel for the chain of `context`."""
        return UserProposalKernel(context, angles, self.proposal.packed, 0.0)


def power_proposal(b: float = 2.0, scale: float = 1.0) -> Callable[[Any], Any]:
    """Return the proposal N(x, scale² · x^b) for positive variables, on their natural scale.

    With b = 2 it is a random walk in log x, and variance bounding if log x has exponential or
    lighter tails. With b < 2 the density must also vanish quickly at zero. With b > 2 it is never
    variance bounding on an unbounded support. A negative proposal is rejected, not redrawn.

    Parameters
    ----------
    b : float, default 2
        The power of x in the variance.
    scale : float, default 1
        The standard deviation at x = 1.

    Returns
    -------
    callable
        A `proposal` for `SubMetropolis` or `UMIDMetropolis`.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, section 6.
    """
    check_between("b", b, 0)
    check_between("scale", scale, 0)
    return lambda x: pm.Normal.dist(x, scale * x ** (b / 2))
