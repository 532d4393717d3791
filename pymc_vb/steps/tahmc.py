"""Temperature-adaptive Hamiltonian Monte Carlo."""

import pickle
import warnings
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pymc.stats.convergence import SamplerWarning, WarningType
from pytensor.graph import Variable

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.metric import parse_fixed_metric
from pymc_vb.adaptation.settings import Settings
from pymc_vb.core.arguments import check_count
from pymc_vb.core.compiled import Vector
from pymc_vb.core.progress import Progress
from pymc_vb.density.unconstrain import require_free_variables
from pymc_vb.parallel.shared_search import SharedSearch
from pymc_vb.parallel.tasks import Executor, TaskRunner
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.search.search import get_min_start_count
from pymc_vb.search.warm_start import WarmStart
from pymc_vb.steps.chain_progress import ChainProgressDisplay
from pymc_vb.steps.compiled_step import CompiledStep
from pymc_vb.steps.pymc_internals import replace_progress_display
from pymc_vb.steps.tempered_chain import TemperedChain, get_declared_stats
from pymc_vb.storage.checkpoint import Checkpoint
from pymc_vb.storage.warm_start import StackedRun, load_warm_start, stack_run
from pymc_vb.warmup.budget import Budget
from pymc_vb.warmup.emulated import find_emulation_incompatibility
from pymc_vb.warmup.modes import rebuild_result, set_start_position
from pymc_vb.warmup.plan import ChainTuning, WarmupPlan
from pymc_vb.warmup.run import run_shared_search, run_warmup

MIN_SEARCH_TUNE = 20  # minimum tuning draws for a mode search
_WARM_START_TUNE = 50  # default tuning draws after a warm start
_EMULATED_TUNE = 500  # tuning draws, with no evaluations, for frequent progress bar updates
_MAX_CHAIN_COUNT = 16  # assumed until the run starts, to reject only an infeasible max_evals
_MIN_SEARCH_EFFORT = 0.5  # shorter fits would split one mode into several


class TAHMC(CompiledStep):
    """Temperature-adaptive Hamiltonian Monte Carlo, for posteriors with one mode or many.

    Warm-up fits a metric, searches for modes, and selects the moves: HMC alone for one mode,
    jumps between modes if their list is complete, and parallel tempering otherwise. Adaptation
    then stops, and each draw is the state at T = 1 after transitions that leave the posterior
    invariant. All parameters are optional.

    Parameters
    ----------
    vars : list of variables or their names, optional
        By default all the model's free variables, continuous and discrete, except any that only
        their own step can sample, such as pymc-bart's.
    reference : {"auto", "flat"}
        The density at T = inf. "auto" is a proper density fitted in warm-up. "flat" is the
        algorithm of Young, Allen and Garcia: always a ladder of π^(1/T), and no jumps.
    temperatures : sequence of float, optional
        All the temperatures, increasing from 1. It may end in ``inf``, the reference itself.
    n_temperatures : int, optional
        The number of rungs, which warm-up then spaces. 1 disables tempering and keeps the jumps.
    max_temperature : float, optional
        The highest temperature.
    target_tau : float, default 10
        With a flat reference, the autocorrelation time that sets the top temperature.
    step_size, path_length : float, optional
        The leapfrog step size and the mean integration time, in the metric's units.
    metric : {"auto", "diagonal", "low_rank", "dense"} or array, default "auto"
        The kind to fit, or fixed variances or a covariance in the unconstrained space. "auto"
        selects the rank by cost, and "low_rank" limits it to 32.
    target_accept : float, optional
        By default 0.8, or 0.3 for a model with no gradient.
    scouts : int, optional
        The minimum number of local searches from dispersed starts in the whole run. By default
        192 to 1024, by the model's cost. 0 disables the search.
    transitions : int, optional
        The number of transitions in each stored draw.
    warm_start : DataTree, optional
        An earlier run, perhaps interrupted or on slightly different data, whose draws give the
        modes and metrics. The default warm-up is then 50 draws in place of 200.
    max_evals : int, optional
        The maximum density evaluations for each chain, including an equal part of the search's.
        The model is then emulated, as with any Python Op, and so must have at most 32
        parameters, all continuous. `diagnose` reports a limit that was too low.
    checkpoint : path, optional
        A directory that stores the seed and every density evaluation. A restarted run reads them
        instead of evaluating again, and returns the draws of an uninterrupted run.
    blas_threads : int, default 1
        The maximum number of BLAS threads for each chain.
    model : Model, optional
        By default the model in context, or else the one that the step is used to sample.
    rng : int or Generator, optional
        Used only outside `pm.sample`, which seeds each chain itself.

    References
    ----------
    Young, Allen and Garcia, "Assessing the application of Markov chain Monte Carlo methods in
    Bayesian statistical computation and inference". Syed, Bouchard-Côté, Deligiannidis and Doucet
    (2022), "Non-reversible parallel tempering".

    Examples
    --------
    >>> with model:
    ...     idata = pm.sample(step=vb.TAHMC())
    """

    name = "tahmc"
    default_tune_steps = 200
    reversible = False
    reads_structure = True
    progress_columns = (
        ("Modes", "n_modes", "d"),
        ("Temps", "n_temperatures", "d"),
        ("Trips", "round_trips", "d"),
        ("Divergences", "divergences", "d"),
        ("Calls", "total_evals", ","),
    )

    def __init__(
        self,
        vars: Any = None,
        *,
        reference: str = "auto",
        temperatures: ArrayLike | None = None,
        n_temperatures: int | None = None,
        max_temperature: float | None = None,
        target_tau: float = 10.0,
        step_size: float | None = None,
        path_length: float | None = None,
        metric: str | ArrayLike = "auto",
        target_accept: float | None = None,
        scouts: int | None = None,
        transitions: int | None = None,
        warm_start: Any = None,
        max_evals: int | None = None,
        checkpoint: str | PathLike[str] | None = None,
        blas_threads: int = 1,
        model: pm.Model | None = None,
        rng: Any = None,
    ) -> None:
        self.settings = Settings(
            reference, temperatures, n_temperatures, max_temperature, target_tau, step_size,
            path_length, metric, target_accept, scouts, transitions,
        )  # fmt: skip
        check_count("max_evals", max_evals)
        self.is_marginal = isinstance(metric, str)  # a given metric covers every variable
        self._budget = Budget(max_evals or np.inf)
        self._checkpoint = None if checkpoint is None else Checkpoint(Path(checkpoint))
        self._set_earlier_run(None if warm_start is None else stack_run(warm_start))
        self.declare_stats(get_declared_stats(self.settings.max_rung_count))
        #: The result of a `run_search` in another process, used instead of a new search.
        self.search_result: bytes | None = None
        #: Whether the step runs one chain of a run whose budget and seeds were set by the caller.
        self.is_preconfigured = False
        self._shared, self.model = SharedSearch(), None
        super().__init__(vars, model, rng, blas_threads=blas_threads)

    def bind_model(self, model: pm.Model) -> list[Variable]:
        """Create the density of `model`, and return the value variables to update."""
        variables = super().bind_model(model)
        if self.earlier_run:
            require_free_variables(model, self.earlier_run[0])
        is_limited = self._checkpoint or self._budget.max_evals < np.inf
        if is_limited or not isinstance(self.settings.metric, str) or self._density.has_python_op():
            self.compile_step()
        return variables

    @property
    def has_checkpoint(self) -> bool:
        """Whether the step stores its density evaluations in a checkpoint directory."""
        return self._checkpoint is not None

    def _set_earlier_run(self, earlier_run: StackedRun | None) -> None:
        self.earlier_run = earlier_run
        self.default_tune_steps = _WARM_START_TUNE if earlier_run else TAHMC.default_tune_steps

    def reset_step(self, earlier_run: StackedRun | None) -> None:
        """Reset the step to its initial state, with `earlier_run` as its warm start."""
        self._set_earlier_run(earlier_run)
        self._shared.take_ownership()
        self.has_chain_fallback = self._is_compiled = False
        if self.model:
            self._density.reset_fallback()

    def prepare_density(self) -> None:
        """Compile the density, and validate the settings and any warm start against it."""
        super().prepare_density()
        target, dimension = self.density.target, self.density.layout.n_continuous
        parse_fixed_metric(self.settings.metric, dimension)
        self._warm_starts: dict[tuple[str | None, int], WarmStart] = {}
        self._get_warm_start()
        self._budget = replace(self._budget, dimension=dimension)
        is_capped = self._budget.max_evals < np.inf
        self._set_earlier_run(self.earlier_run)
        reason = find_emulation_incompatibility(self.create_context(0))
        if is_capped and reason:
            raise ValueError(
                f"max_evals needs an emulator of the model, which cannot be made since {reason}. "
                "Leave max_evals out, and limit the calls by scouts=, tune= and transitions=1."
            )
        replace(self._budget, chains=_MAX_CHAIN_COUNT, draws=1).check_minimum()
        self._is_expensive = (is_capped or target.calls_python) and not reason
        if self._is_expensive:
            self.default_tune_steps = _EMULATED_TUNE
        if self._checkpoint:
            self._checkpoint.open_directory(self.density)
        if dimension and not target.has_gradient:
            warnings.warn(
                "The model has no gradient, so TAHMC will use gradient-free moves, with the same "
                "mode search. These slow down beyond some tens of parameters; "
                "give the Op a gradient to sample faster.",
                skip_file_prefixes=(str(Path(__file__).parent),),
            )

    def set_run_size(self, chains: int, draws: int, tune: int | None) -> None:
        """Set `chains` and `draws` in the budget, and validate `max_evals` and the checkpoint."""
        if self.is_preconfigured:
            return
        self._budget = replace(self._budget, chains=chains, draws=max(draws, 1))
        self._budget.check_minimum()
        if self._budget.max_evals < np.inf and tune is not None and tune < MIN_SEARCH_TUNE:
            raise ValueError(
                f"max_evals needs a warm-up, to fit the emulator in. Use tune={MIN_SEARCH_TUNE} or "
                "more, or leave it out."
            )
        if self._checkpoint:
            self._checkpoint.open_directory(self.density)

    def restore_generator(self, rng: np.random.Generator) -> np.random.Generator:
        """Return the generator that the checkpoint stores for `rng`, or else `rng`."""
        return self._checkpoint.restore_generator(rng) if self._checkpoint else rng

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Reset the chain with `rng`, and join the shared search if `tune` allows one."""
        can_restore = self.model and not self.is_preconfigured
        super().setup_chain(self.restore_generator(rng) if can_restore else rng, tune, draws)
        if self.model and not self.search_result and self.can_share_search(tune):
            self.density.reload_data()
            self._shared.join_run(self.rng.bit_generator.seed_seq, (self.density.data_digest, tune))

    def can_share_search(self, tune: int) -> bool:
        """Return whether a warm-up of `tune` draws can share one mode search among all chains."""
        if self.density.others or self.has_chain_fallback:
            return False
        is_warm = tune > 0 and self.earlier_run is not None
        return self._has_search(tune) or is_warm or self._is_emulated(tune)

    def _is_emulated(self, tune: int) -> bool:
        return self._is_expensive and tune >= MIN_SEARCH_TUNE

    def _has_search(self, tune: int) -> bool:
        return tune >= MIN_SEARCH_TUNE and self.settings.scouts != 0

    def create_context(self, tune: int) -> WarmupContext:
        """Return the context for a warm-up of `tune` draws."""
        density, checkpoint, ratio = self.density, self._checkpoint, tune / self.default_tune_steps
        effort = max(min(ratio, np.sqrt(ratio)), _MIN_SEARCH_EFFORT * self._has_search(tune))
        target = checkpoint.get_journaled_target(density) if checkpoint else density.target
        return WarmupContext(
            target, self.settings, density.prior, self.rng, effort, bool(density.others)
        )

    def _create_plan(self, context: WarmupContext, tune: int) -> WarmupPlan:
        start_count = get_min_start_count(context) * self._has_search(tune)
        return WarmupPlan(
            start_count, self._get_warm_start(), self._is_emulated(tune), self._budget
        )

    def run_search(
        self,
        context: WarmupContext,
        tune: int,
        entropy: Any,
        executor: Executor,
        part_count: int | None = None,
    ) -> Progress[bytes]:
        """Run the search that all chains share on `executor`, and return its pickled result."""
        tasks = TaskRunner(context, executor, entropy, part_count)
        plan = self._create_plan(context, tune)
        return pickle.dumps((yield from run_shared_search(context, plan, tasks)))

    def _get_shared_result(
        self, tune: int, context: WarmupContext
    ) -> Progress[ModeSearchResult | None]:
        search = partial(self.run_search, context, tune, self.rng.bit_generator.seed_seq.entropy)
        return pickle.loads(self.search_result or (yield from self._shared.get_result(search)))

    def start_chain(self, origin: Vector, tune: int) -> TemperedChain:
        """Return a chain at a position with a finite density, if there is one near `origin`."""
        context = self.create_context(tune)
        context.state.angle_centres[:] = origin[context.structure.angles]
        # Without a mode search, the chain begins exactly at the user's start position. The default
        # start is jittered, since it is often in a funnel's neck.
        has_initval = any(x is not None for x in self.density.model.rvs_to_initial_values.values())
        is_user_start = has_initval or not np.array_equal(origin, context.prior.origin)
        set_start_position(context, origin, is_exact=is_user_start and not self._has_search(tune))

        plan, tuning = self._create_plan(context, tune), ChainTuning(context, self._budget, origin)
        warm_start, warning = plan.warm_start, None
        if (
            not tune
            and warm_start
            and (result := rebuild_result(tuning.search_context, warm_start))
        ):
            tuning.set_search_result(result)
        if tune < MIN_SEARCH_TUNE and self.settings.scouts != 0:
            message = (
                f"tune={tune} is too short for TAHMC to search for modes, so it may miss some. "
                f"Use tune={MIN_SEARCH_TUNE} or more, or leave it out."
            )
            warning = SamplerWarning(WarningType.BAD_PARAMS, message, "warn")
        provider = partial(self._get_shared_result, tune) if self.can_share_search(tune) else None
        warmup = run_warmup(tuning, plan, provider)
        return TemperedChain(tuning, warmup, self.density.model_digest, warning)

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[Any], dict[str, list]]:
        replace_progress_display(self, ChainProgressDisplay)
        return super()._progressbar_config(n_chains)

    def __copy__(self) -> "TAHMC":
        # With a population step, PyMC advances copies in lockstep, so no copy may wait for another.
        clone = object.__new__(type(self))
        clone.__dict__ = self.__dict__ | {"_shared": SharedSearch()}
        return clone

    def _get_warm_start(self) -> WarmStart | None:
        """Return `earlier_run` as a `WarmStart` for the model's current data, or None."""
        if self.earlier_run is None:
            return None
        key = self.density.data_digest, self.density.fallback_level
        if key not in self._warm_starts:
            self._warm_starts = {key: load_warm_start(self.density, *self.earlier_run)}
        return self._warm_starts[key]
