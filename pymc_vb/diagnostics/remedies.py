"""Merging the changes that failed checks request into one line of code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pymc_vb.diagnostics.draws import Draws
from pymc_vb.diagnostics.report import Finding, Level
from pymc_vb.diagnostics.sampler_stats import find_stat, has_single_tahmc_step, strip_step_prefix

DEFAULT_DRAWS = 1000  # per chain, in pm.sample
DEFAULT_CHAINS = 2  # the minimum default of pm.sample
DEFAULT_TUNE = 200  # draws: TAHMC's default, the shortest of any step
MAX_DEFAULT_SCOUTS = 1024  # TAHMC's default for an inexpensive model
LONG_TUNE = 1000  # minimum draws of a longer warm-up
MIN_FACTOR = 2  # on a count, since a smaller change is within Monte Carlo error
MAX_FACTOR = 10  # on a new run's length, since the ESS of unconverged chains is unreliable
REJECTION_FACTOR = 0.2  # on 1 - target_accept, as from 0.95 to 0.99
#: The constructor of each step that one sample stat identifies.
STEP_BY_STAT = {
    "renewal": "vb.UMIDMetropolis()",
    "metric_scale": "vb.Langevin()",
    "nstep_out": "pm.Slice()",
    "scaling": "pm.Metropolis()",
}
#: The sample stat that records each option of TAHMC.
STAT_BY_OPTION = dict(scouts="n_scouts", n_temperatures="n_temperatures", transitions="transitions")
#: Stats of wrappers and of steps whose required arguments a run does not record.
UNIDENTIFIED_STEP_STATS = {"n_calls", "chosen", "lambda", "c"}


class Remedy(NamedTuple):
    """Changes to the sampling call. Remedies merge by the maximum of each field."""

    draw_factor: float = 0
    longer_warmup: bool = False
    use_tahmc: bool = False
    chains: int = 0
    new_seed: bool = False
    transition_factor: float = 0
    scouts: int = 0
    n_temperatures: int = 0
    target_accept: float = 0
    max_evals: int = 0
    warm_start: bool = False


class Check(NamedTuple):
    """A finding before remedies are merged. A string `remedy` is code that does not sample."""

    level: Level
    topic: str
    message: str
    remedy: Remedy | str = ""


@dataclass(frozen=True)
class SampleCall:
    """The `pm.sample` call that produced `draws`, reconstructed from `stats` and the step.

    `step_options` has the non-default settings of a TAHMC `step`.
    """

    stats: xr.Dataset
    draws: Draws
    has_step: bool = False
    step_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_tahmc(self) -> bool:
        """Whether exactly one of the run's steps was TAHMC."""
        return has_single_tahmc_step(self.stats, self.draws)

    def format_remedy(self, remedy: Remedy) -> str:
        """Return the code that repeats this call with the changes in `remedy`."""
        _, chain_count, draw_count = self.draws.values.shape
        factor = max(ceil(remedy.draw_factor), MIN_FACTOR) if remedy.draw_factor else 1
        if self.is_tahmc and remedy == Remedy(remedy.draw_factor):  # the draws remain valid
            return f"vb.extend(idata, draws={(factor - 1) * draw_count})"
        tune = int(self.stats.attrs.get("tuning_steps") or 0)
        if remedy.use_tahmc and not self.is_tahmc:  # `tune` and `draws` were for another step
            step, tune, draw_count = "vb.TAHMC()", 0, DEFAULT_DRAWS
        else:
            step = self._format_tahmc(remedy) if self.is_tahmc else self._identify_step()
            if remedy.longer_warmup:
                tune, factor = max(MIN_FACTOR * tune, LONG_TUNE), min(factor, MAX_FACTOR)
            draw_count = max(factor * draw_count, DEFAULT_DRAWS * remedy.longer_warmup)
        chain_count = max(chain_count, remedy.chains)
        arguments = {
            "draws": draw_count != DEFAULT_DRAWS and draw_count,
            "tune": tune > DEFAULT_TUNE and tune,
            "chains": chain_count > DEFAULT_CHAINS and chain_count,
            "random_seed": int(remedy.new_seed),
            "step": step,
        }
        return _format_call("pm.sample", {name: x for name, x in arguments.items() if x})

    def _identify_step(self) -> str:
        """Return the code for the run's `step=`, which is empty if PyMC assigned the steps."""
        names = {strip_step_prefix(name) for name in self.stats}
        if not self.has_step and (not names or ("energy" in names and "n_evals" not in names)):
            return ""
        if "renewal" in names:  # the default UMIDMetropolis, whose stats include Langevin's
            names -= {"c", "metric_scale"}
        steps = [step for stat, step in STEP_BY_STAT.items() if stat in names]
        is_identified = len(steps) == 1 and not names & {*UNIDENTIFIED_STEP_STATS, "energy"}
        return steps[0] if is_identified and not self.has_step else "step"

    def _format_tahmc(self, remedy: Remedy) -> str:
        """Return the TAHMC constructor, with each option in `remedy` above its previous value."""
        previous = {
            name: int(find_stat(self.stats, self.draws, stat).max(initial=0))
            for name, stat in STAT_BY_OPTION.items()
        }
        options = {"scouts": previous["scouts"]} if previous["scouts"] > MAX_DEFAULT_SCOUTS else {}
        options |= self.step_options
        if options.get("scouts") == 0:  # a new run restores the default search
            del options["scouts"]
        for name in ("scouts", "n_temperatures", "max_evals"):
            if requested := getattr(remedy, name):
                old_value = max(previous.get(name, 0), options.get(name, 0))
                options[name] = requested if requested > old_value else MIN_FACTOR * old_value
        if remedy.transition_factor:
            factor = int(np.clip(ceil(remedy.transition_factor), MIN_FACTOR, MAX_FACTOR))
            options["transitions"] = factor * previous["transitions"]
        changes: dict[str, Any] = {"warm_start": "idata"} if remedy.warm_start else {}
        if remedy.target_accept:
            rates = find_stat(self.stats, self.draws, "acceptance_rate")
            mean_rate = np.nanmean(rates) if np.isfinite(rates).any() else 0
            rejection = REJECTION_FACTOR * (1 - options.get("target_accept", mean_rate))
            target = 1 - float(f"{max(rejection, 1e-6):.1g}")
            changes["target_accept"] = round(max(target, remedy.target_accept), 6)
        if self.has_step and previous["scouts"] and not changes and options == self.step_options:
            return "step"
        return _format_call("vb.TAHMC", {name: repr(x) for name, x in options.items()} | changes)


def merge_remedies(checks: Sequence[Check], call: SampleCall) -> list[Finding]:
    """Return `checks` as findings, with one merged remedy for `call` on the most severe checks."""
    selected = [check for check in checks if isinstance(check.remedy, Remedy)]
    problems = [check for check in checks if check.level == "problem" and check.remedy]
    code = ""
    # A problem whose remedy does not sample takes precedence over cautions.
    if selected and (not problems or any(check in selected for check in problems)):
        columns = zip(*(check.remedy for check in selected), strict=True)
        code = call.format_remedy(Remedy._make(map(max, columns)))

    def get_remedy_code(check: Check) -> str:
        if isinstance(check.remedy, Remedy):
            return code if check.level == "problem" or not problems else ""
        return check.remedy if check.level == "note" or not code else ""

    return [Finding(*check[:3], get_remedy_code(check)) for check in checks]


def _format_call(function: str, arguments: Mapping[str, Any]) -> str:
    return f"{function}({', '.join(f'{name}={value}' for name, value in arguments.items())})"
