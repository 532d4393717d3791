"""The chain and stats that SubMetropolis, UMIDMetropolis and Langevin share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.metric import parse_fixed_metric
from pymc_vb.adaptation.metropolis import MetropolisKernel, estimate_discrete_sd
from pymc_vb.adaptation.settings import Settings
from pymc_vb.adaptation.student import fit_component, fit_tails
from pymc_vb.core.compiled import Indices, Matrix, Vector
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import ACCEPTANCE_SUM, MOVE_COUNT, TARGET_ROW, evaluate_row
from pymc_vb.density.layout import Point
from pymc_vb.density.proposal import CompiledProposal
from pymc_vb.steps.compiled_step import CompiledStep, Stats
from pymc_vb.warmup.metropolis import get_default_thinning, tune_kernel

_DEFAULT_TUNE = 200

#: The stats that every tuned `MetropolisKernel` reports.
TUNING_STATS: tuple[str, ...] = ("step_size", "metric_scale", "axis_share")


class MetropolisChain:
    """One chain of `kernel`, which is tuned only if `tuning` is not empty."""

    def __init__(self, kernel: MetropolisKernel, tuning: tuple[str, ...], constants: Stats) -> None:
        self.kernel, self.state = kernel, kernel.state
        self._tuning_names, self._constants = tuning, constants
        self._fixed_transitions = kernel.context.settings.transitions
        self.transitions = self._fixed_transitions or get_default_thinning(kernel)
        self._frozen_stats: Stats | None = None
        self._start = self.state.position[TARGET_ROW].tobytes()

    @property
    def evals(self) -> int:
        """The number of density evaluations so far."""
        return self.kernel.context.evals

    local_evals = evals

    def warm_up(self) -> Progress[None]:
        """Tune the kernel and the thinning."""
        if self._tuning_names:
            thinning = yield from tune_kernel(self.kernel)
            self.transitions = self._fixed_transitions or thinning
        else:
            self.advance_draw()

    def freeze_tuning(self) -> None:
        """End adaptation."""
        self._frozen_stats = self._get_tuning_stats()

    def advance_draw(self) -> None:
        """Apply the transitions of one stored draw."""
        self.kernel.apply_moves(self.transitions)

    def refresh_logp(self) -> None:
        """Recompute the log density at the current position."""
        evaluate_row(self.state, TARGET_ROW)
        self._start = self.state.position[TARGET_ROW].tobytes()

    def get_validation_positions(self) -> list[Vector]:
        """Return a list with the current position in the model's coordinates."""
        return [self.state.get_model_point(TARGET_ROW)[0].copy()]

    def collect_stats(self) -> Stats:
        """Return the stats of the moves since the last call."""
        counters, start = self.state.counters, self._start
        self._start = self.state.position[TARGET_ROW].tobytes()
        accept = float(counters[ACCEPTANCE_SUM]) / (float(counters[MOVE_COUNT]) or np.nan)
        counters[ACCEPTANCE_SUM] = counters[MOVE_COUNT] = 0
        moves = {"accept": accept, "held": start == self._start}
        return moves | (self._frozen_stats or self._get_tuning_stats())

    def restore_tuning(self, positions: Matrix, stats: Mapping[str, Any]) -> None:
        """Rebuild the kernel from a run's `positions` and last `stats`, with no thinning."""
        kernel, context = self.kernel, self.kernel.context
        if self._tuning_names:
            kernel.centre_angle_columns(positions)
            kernel.discrete_sd = estimate_discrete_sd(positions[:, context.dimension :])
            if context.dimension:
                draws, kind = positions[:, : context.dimension], context.settings.metric
                kind = "diagonal" if context.fixed_metric else kind
                component = fit_component(context, kernel.component, draws, None, kind)
                component = fit_tails(component, draws, rescale=True).component
                kernel.component = context.apply_user_settings(component)
            kernel.restore_tuning({name: float(stats[name]) for name in self._tuning_names})
            kernel.pack_tuning()
        self.transitions = 1
        self.freeze_tuning()

    def _get_tuning_stats(self) -> Stats:
        tuning = self.kernel.get_tuning() if self._tuning_names else {}
        return {"transitions": self.transitions} | tuning | self._constants


class MetropolisStep(CompiledStep):
    """A step that makes `transitions` reversible Metropolis-Hastings moves in each draw.

    `tuning` names the stats that its kernel reports, and `constants` are stats that never change.
    """

    reversible: ClassVar[bool] = True
    default_tune_steps: int | None = _DEFAULT_TUNE
    progress_columns = (
        ("Accept", "accept", "0.2f"),
        ("Transitions", "transitions", "d"),
        ("Evals", "n_evals", "d"),
    )
    proposal: CompiledProposal | None = None
    #: The arguments of `CompiledProposal` after `density`, if the user passed a proposal.
    given_proposal: tuple[Any, Any, str, bool] | None = None

    def __init__(
        self,
        vars: Any,
        model: pm.Model | None,
        rng: Any,
        settings: Settings,
        gradient: bool,
        tuning: tuple[str, ...] = (),
        constants: Stats | None = None,
        blas_threads: int = 1,
    ) -> None:
        self.settings, self._tuning_names, self._constants = settings, tuning, constants or {}
        self.declare_stats(
            {"held": (bool, []), "transitions": (np.int64, [])}
            | dict.fromkeys(("accept", *tuning, *self._constants), (np.float64, []))
        )
        super().__init__(vars, model, rng, gradient, blas_threads)

    def bind_model(self, model: pm.Model) -> list[Variable]:
        """Compile the density of `model` and any `given_proposal`; return the value variables."""
        variables = super().bind_model(model)
        parse_fixed_metric(self.settings.metric, self.density.layout.n_continuous)
        if self.given_proposal:
            self.proposal = CompiledProposal(self.density, *self.given_proposal)
        return variables

    @abstractmethod
    def make_kernel(self, context: WarmupContext, angles: Indices) -> MetropolisKernel:
        """Return a new kernel for the chain of `context`."""

    def start_chain(self, origin: Vector, tune: int) -> MetropolisChain:
        """Return a new chain at `origin`, whose adaptation effort depends on `tune`."""
        density, ratio = self.density, tune / _DEFAULT_TUNE
        context = WarmupContext(
            density.target, self.settings, density.prior, self.rng,
            effort=min(ratio, np.sqrt(ratio)), is_conditioned=bool(density.others),
        )  # fmt: skip
        context.state.set_position(TARGET_ROW, origin)
        kernel = self.make_kernel(context, density.target.structure.angles)
        return self.get_chain_class(context)(kernel, self._tuning_names, self._constants)

    def get_chain_class(self, context: WarmupContext) -> type[MetropolisChain]:
        """Return the `MetropolisChain` class that runs the kernel in `context`."""
        return MetropolisChain

    def create_resumed_copy(
        self, points: Sequence[Point], stats: Mapping[str, Any], rng: np.random.Generator
    ) -> "MetropolisStep":
        """Return a copy with one transition per draw, and the final tuning of a run.

        `stats` has a chain's last sample stats. The shape of the metric is rebuilt from `points`.
        """
        if missing := [name for name in self._tuning_names if name not in stats]:
            raise ValueError(
                f"The run has no stats {missing}, which {type(self).__name__} records. "
                "Pass the whole result of pm.sample, with the step that produced it."
            )
        if self.proposal:
            self.proposal.rebuild_if_stale()
        clone = copy(self)
        clone.setup_chain(rng, 0, 0)
        positions = np.array([self.density.layout.flatten_point(point) for point in points])
        clone.begin_chain(points[0]).restore_tuning(positions, stats)
        return clone

    def step(self, point: Point) -> tuple[Point, list[Stats]]:
        """Return the draw that follows `point`, and its stats."""
        if self.proposal:
            if self.chain is None:
                self.proposal.rebuild_if_stale()
            self.proposal.set_conditioning_values(point)
        return super().step(point)
