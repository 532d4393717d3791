"""The lifecycle that every compiled step method shares."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import copy, deepcopy
from functools import cache
from typing import Any, ClassVar, Protocol

import numpy as np
import pymc as pm
from pymc.exceptions import SamplingError
from pymc.step_methods.compound import StepMethodState
from pymc.util import get_random_generator, get_value_vars_from_user_vars
from pytensor.graph import Variable
from rich.progress import TextColumn
from rich.table import Column
from threadpoolctl import ThreadpoolController

from pymc_vb.core.arguments import check_count
from pymc_vb.core.compiled import Vector
from pymc_vb.core.progress import Progress, WarmupStatus, track_progress
from pymc_vb.core.state import TARGET_ROW, State
from pymc_vb.density.density import Density
from pymc_vb.density.layout import Point
from pymc_vb.density.variables import needs_own_step
from pymc_vb.parallel.shared_directory import exit_with_parent
from pymc_vb.steps.binding import BoundStep
from pymc_vb.steps.chain_progress import WarmupStats
from pymc_vb.steps.pymc_internals import is_sampling_verbosely

Stats = dict[str, Any]

_EVALS_PER_UPDATE = 80  # expensive evaluations between updates of the progress bar
_MIN_THREADED_COST = 20.0  # microseconds per call, below which BLAS uses one thread anyway


class Chain(Protocol):
    """The state of one chain. Its current point is the TARGET_ROW of `state`."""

    state: State

    @property
    def evals(self) -> int:
        """The number of density evaluations so far."""

    @property
    def local_evals(self) -> int:
        """The evaluations executed by this chain, whereas `evals` prorates the shared search."""

    def warm_up(self) -> Progress[None]:
        """Return the warm-up generator. Other steps may update their variables at each yield."""

    def freeze_tuning(self) -> None:
        """End adaptation."""

    def advance_draw(self) -> None:
        """Apply the transitions of one stored draw."""

    def refresh_logp(self) -> None:
        """Recompute the log density at the chain's positions, after other steps have run."""

    def get_validation_positions(self) -> list[Vector]:
        """Return positions in the model's coordinates from each mode that warm-up found."""

    def collect_stats(self) -> Stats:
        """Return the stats since the last call, except `model_logp` and `n_evals`."""


@cache
def _get_thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _raise_propriety_error(message: str | None) -> None:
    if message:
        raise SamplingError(message)


def _resolve_variables(requested: Sequence[Any], model: pm.Model) -> list[Variable]:
    """Return the value variables for `requested`, a sequence of variables or their names."""
    if unknown := [v for v in requested if isinstance(v, str) and v not in model.named_vars]:
        raise ValueError(f"The model has no variables {unknown}. Check the names in `vars`.")
    resolved = [model[v] if isinstance(v, str) else v for v in requested]
    values = list(dict.fromkeys(get_value_vars_from_user_vars(resolved, model)))
    if placeholders := [value.name for value in values if needs_own_step(model, value)]:
        raise ValueError(
            f"The density of {placeholders} is a placeholder, so only its own step can sample it. "
            "Leave it out of `vars`, and PyMC will assign that step."
        )
    return values


class CompiledStep(BoundStep):
    """A step method whose moves are compiled kernels on a `Density`.

    A subclass declares its stats and creates a `Chain`. This class schedules that chain's warm-up
    over PyMC's tuning draws, and synchronises the chain with the points and data that PyMC passes.
    """

    _state_class = StepMethodState
    chain: Chain | None
    rng: Any

    #: For each column of the progress bar: its heading, its stat and that stat's format.
    progress_columns: ClassVar[Sequence[tuple[str, str, str]]] = ()

    #: Whether the step's kernels use the structure of the model's graph.
    reads_structure: ClassVar[bool] = False
    #: Whether the step samples the marginal density, and then draws the latent blocks.
    is_marginal = False

    def __init__(
        self,
        vars: Any,
        model: pm.Model | None,
        rng: Any,
        gradient: bool = True,
        blas_threads: int = 1,
    ) -> None:
        check_count("blas_threads", blas_threads)
        self._requested_vars = vars if vars is None or isinstance(vars, list | tuple) else [vars]
        self._gradient, self._blas_threads = gradient, blas_threads
        #: Whether a chain replaced the density, so that other processes may have a different one.
        self.has_chain_fallback = False
        _get_thread_pools()  # cached before any fork
        self.setup_chain(get_random_generator(rng), self.default_tune_steps or 0, 0)
        super().__init__(model, all(isinstance(v, str) for v in self._requested_vars or ()))

    def get_default_variables(self, model: pm.Model) -> list[Variable]:
        """Return the value variables that the step updates if `vars` is None."""
        return model.value_vars

    def bind_model(self, model: pm.Model) -> list[Variable]:
        """Create the uncompiled density of `model`, and return the value variables to update."""
        if self._requested_vars is None:
            defaults = self.get_default_variables(model)
            variables = [v for v in defaults if not needs_own_step(model, v)]
        else:
            variables = _resolve_variables(self._requested_vars, model)
        if not variables:
            raise ValueError(
                f"The model has no free variable for {type(self).__name__} to sample. "
                "Leave the step out, and PyMC will choose for those that it has."
            )
        self._density = Density(
            model,
            variables,
            self._gradient,
            self.reads_structure,
            self.is_marginal,
            should_load=False,
        )
        self.chain, self._is_compiled = None, False
        return variables

    @property
    def density(self) -> Density:
        """The compiled density."""
        self.compile_step()
        return self._density

    def compile_step(self) -> None:
        """Run `prepare_density` once, with a log message unless `pm.sample` has `quiet=True`."""
        if self._is_compiled:
            return
        if is_sampling_verbosely():
            logging.getLogger("pymc").info(f"Compiling the model for {type(self).__name__}...")
        self._is_compiled = True  # `prepare_density` reads `density`
        try:
            self.prepare_density()
        except BaseException:
            self._is_compiled = False
            raise

    def prepare_density(self) -> None:
        """Compile the density for the model's current data."""
        self.density.reload_data()

    def declare_stats(self, stats: dict[str, tuple[Any, list[int]]]) -> None:
        """Declare `stats`, a dtype and shape for each name, in the formats of both backends."""
        self.stats_dtypes_shapes: dict[str, tuple[Any, list[int]]] = {
            "model_logp": (np.float64, []),
            "n_evals": (np.int64, []),
        } | stats
        self.stats_dtypes = [
            {
                name: np.dtype((dtype, tuple(shape))) if shape else dtype
                for name, (dtype, shape) in self.stats_dtypes_shapes.items()
            }
        ]

    @abstractmethod
    def start_chain(self, origin: Vector, tune: int) -> Chain:
        """Return a new chain at or near `origin`, with `tune` draws for adaptation."""

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Discard the previous chain, and set `rng` and `tune`. `step` creates the next chain."""
        super().setup_chain(rng, tune, draws)
        exit_with_parent()
        self.tune, self._tune_draws, self._draw_count = tune > 0, tune, 0
        self.chain = None
        self._last_bytes, self._evals, self._progress = b"", 0.0, 0.0
        self._warmup: Iterator[float] | None = None

    def step(self, point: Point) -> tuple[Point, list[Stats]]:
        """Return the draw that follows `point`, and its stats."""
        if self._warmup is None and self.chain and self.density.target.cost < _MIN_THREADED_COST:
            return self._run_step(point)
        # Warm-up evaluates extreme positions, where overflow is expected.
        with self.limit_threads(), np.errstate(all="ignore"):
            return self._run_step(point)

    def limit_threads(self) -> Any:
        """Return a context that limits BLAS to `blas_threads`, for reproducible rounding."""
        return _get_thread_pools().limit(limits=self._blas_threads, user_api="blas")

    def _run_step(self, point: Point) -> tuple[Point, list[Stats]]:
        chain, density = self.chain or self.begin_chain(point), self.density
        state = chain.state
        if self._draw_count:
            position = density.layout.flatten_point(point)
            has_moved = position.tobytes() != self._last_bytes
            if has_moved:
                state.position[TARGET_ROW] = position = state.from_model(position, TARGET_ROW)
            if density.condition_on(point) or has_moved:
                if has_moved and state.angles.size:  # another step ignores the angle window
                    state.set_angle_centres(state.angle_centres, position)
                chain.refresh_logp()
        self._draw_count += 1
        if self._warmup is None:
            chain.advance_draw()
        elif not self._advance_warmup(chain, self._warmup):
            if self._warmup is None:
                chain = self._validate_warmup(chain, point)
            chain.advance_draw()
        position, logp = chain.state.get_model_point(TARGET_ROW)
        point, logp = density.build_point(point, position, logp, self._latent_rng)
        previous, self._last_bytes = self._last_bytes, density.layout.flatten_point(point).tobytes()
        if self.tune and (checks := density.propriety_checks) and self._last_bytes != previous:
            _raise_propriety_error(checks.check_outward_ray(position, density.compute_logp))
        evals, self._evals = chain.evals - self._evals, chain.evals
        stats = {"model_logp": logp, "n_evals": int(evals)} | chain.collect_stats()
        return point, [WarmupStats(stats, copy(self._status)) if self._warmup else stats]

    def begin_chain(self, point: Point) -> Any:
        """Validate the density, and return a new chain that starts from `point`."""
        self.density.reload_data()
        self._start_point, self._start_rng = deepcopy((point, self.rng))
        # A separate stream, since the interleaving of warm-up and draws depends on the workers.
        self._latent_rng = np.random.default_rng(deepcopy(self.rng).integers(2**62))
        self._validate_density(point, [])
        return self._create_chain(point, self._tune_draws * self.tune, self.tune)

    def _create_chain(self, point: Point, tune: int, should_adapt: bool) -> Chain:
        chain = self.start_chain(self.density.layout.flatten_point(point), tune)
        if chain.state.logp[TARGET_ROW] == -np.inf:
            raise SamplingError(self.density.explain_failure(point))
        start = self.density.layout.update_point(point, chain.state.get_model_point(TARGET_ROW)[0])
        checks = self.density.propriety_checks
        _raise_propriety_error(checks.check_initial_point(start, self.density.compute_logp))
        self.chain, self._evals, self._progress = chain, 0.0, 0.0
        if should_adapt:
            self._status = WarmupStatus()
            self._warmup = track_progress(chain.warm_up(), self._status)
        else:
            chain.freeze_tuning()
        return chain

    def _validate_density(self, point: Point, positions: list[Vector]) -> bool:
        """Return whether `Density.validate_logp` passes at the chain's start and `positions`."""
        start = self.density.layout.flatten_point(self._start_point)
        is_valid = self.density.validate_logp(point, [start, *positions])
        self.has_chain_fallback |= not is_valid
        return is_valid

    def _validate_warmup(self, chain: Chain, point: Point) -> Chain:
        """Return `chain` or, if its density fails validation, a chain tuned on the fallback.

        The new chain has the same start and seed, so it equals a chain created after the fallback.
        """
        while not self._validate_density(point, chain.get_validation_positions()):
            self.rng, layout = deepcopy(self._start_rng), self.density.layout
            start = layout.update_point(point, layout.flatten_point(self._start_point))
            chain = self._create_chain(start, self._tune_draws, should_adapt=True)
            self._finish_warmup(chain)
        return chain

    def _finish_warmup(self, chain: Chain) -> None:
        for _ in self._warmup or ():
            pass
        chain.freeze_tuning()
        self._warmup = None

    def _advance_warmup(self, chain: Chain, warmup: Iterator[float]) -> bool:
        """Advance warm-up to this draw's fraction of `tune`. Return whether to skip the draw."""
        target_progress = self._draw_count / self._tune_draws if self.tune else 1.0
        if target_progress >= 1:
            self._finish_warmup(chain)
            return False
        is_behind = self._progress < target_progress
        is_expensive = self.density.target.calls_python
        eval_limit = chain.local_evals + _EVALS_PER_UPDATE if is_expensive else np.inf
        while self._progress < target_progress and chain.local_evals < eval_limit:
            self._progress = next(warmup, 1.0)
        return is_behind or not self.density.others  # with other steps, every draw must move

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"chain": None, "_warmup": None, "_draw_count": 0}

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[TextColumn], dict[str, list]]:
        columns = [
            TextColumn(f"{{task.fields[{stat}]:{spec}}}", table_column=Column(heading, ratio=1))
            for heading, stat, spec in self.progress_columns
        ]
        return columns, {stat: [0] * n_chains for _, stat, _ in self.progress_columns}

    def _make_progressbar_update_functions(self) -> tuple[Callable[[Stats], Stats]]:
        def select_stats(stats: Stats) -> Stats:
            shown = {stat: stats[stat] for _, stat, _ in self.progress_columns}
            return shown | {"failing": stats.get("divergences", 0) > 0}

        return (select_stats,)
