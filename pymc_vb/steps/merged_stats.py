"""One dict of stats for a draw in which each of several steps ran any number of times.

PyMC's Zarr backend and progress bar expect one dict from each step in a list, with every stat in
every draw. So a wrapper cannot forward the dicts of the steps inside it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pymc.step_methods.compound import BlockedStep

from pymc_vb.steps.compiled_step import Stats

# Pooled over all the calls in a draw.
_FAILURE_STATS = ("diverging", "warning")
_POOLED_STATS = ("model_logp", "n_evals", "accept", "held", *_FAILURE_STATS)
_ACCEPTANCE_STATS = ("accept", "mean_tree_accept", "acceptance_rate")
_EVALUATION_STATS = ("n_evals", "tree_size", "n_steps", "nstep_in", "nstep_out")

# Stats of one call, which are reset if the step did not run. Other stats, such as a step size or a
# cumulative count, keep their last values.
_PER_CALL_STATS = frozenset({
    *_ACCEPTANCE_STATS, *_EVALUATION_STATS, "accepted", "depth", "energy", "energy_error",
    "n_calls", "index_in_trajectory", "jump_acceptance", "max_energy_error", "p_jump",
    "path_length", "perf_counter_diff", "perf_counter_start", "process_time_diff",
    "reached_max_treedepth",
})  # fmt: skip


class MergedStats:
    """Merges the stats of `steps` with the wrapper's integer stats, `wrapper_names`.

    A name that several steps use has the index of its step as a suffix, as in `step_size_1`.
    """

    def __init__(self, steps: Sequence[BlockedStep], wrapper_names: Iterable[str]) -> None:
        self.shapes: dict[str, tuple[Any, Any]] = {
            "held": (bool, []),
            "accept": (np.float64, []),
            **dict.fromkeys(("n_evals", *wrapper_names), (np.int64, [])),
        }
        self.dtypes = {name: dtype for name, (dtype, _) in self.shapes.items()}
        step_names = [name for step in steps for name in step.stats_dtypes[0]]
        name_counts = Counter([*wrapper_names, *step_names])
        self._names: list[dict[str, str]] = []
        for index, step in enumerate(steps):
            names = {}
            for name, dtype in step.stats_dtypes[0].items():
                is_unambiguous = name in _POOLED_STATS or name_counts[name] == 1
                names[name] = merged = name if is_unambiguous else f"{name}_{index}"
                self.dtypes.setdefault(merged, dtype)
                self.shapes.setdefault(merged, step.stats_dtypes_shapes[name])
            self._names.append(names)
        self._defaults = {name: _get_missing_value(dtype) for name, dtype in self.dtypes.items()}
        self._per_call_defaults = {
            merged: 0 if name in _EVALUATION_STATS else self._defaults[merged]
            for names in self._names
            for name, merged in names.items()
            if name in _PER_CALL_STATS or (name in _POOLED_STATS and name != "model_logp")
        }
        self._renamed = [any(old != new for old, new in names.items()) for names in self._names]
        self._complete_count = len(self._names[0]) if self._renamed == [False] else None
        self._acceptance_names = [
            [n for n in _ACCEPTANCE_STATS if n in names][:1] for names in self._names
        ]
        self._evaluation_names = [
            [n for n in _EVALUATION_STATS if n in names] for names in self._names
        ]

    def make_defaults(self) -> Stats:
        """Return the default value of each stat, for use before any step has run."""
        return dict(self._defaults)

    def merge_calls(self, last: Stats, calls: Sequence[tuple[int, Stats]], own: Stats) -> Stats:
        """Return the stats of a draw from its `calls`, each a step's index and its stats.

        `last` has the previous draw's stats, and `own` the wrapper's. The first call's dict may be
        modified and returned.
        """
        # Fast path: a single step reported all of its stats.
        is_complete = calls and len(calls[0][1]) == self._complete_count
        merged = calls[0][1] if is_complete else last | self._per_call_defaults
        merged |= own
        evaluation_count, acceptance_sum, acceptance_count = 0, 0.0, 0
        failures: Stats = {}
        for index, stats in calls:
            if self._renamed[index]:
                merged |= {self._names[index][name]: value for name, value in stats.items()}
            else:
                merged |= stats
            if stats.get("diverging") or stats.get("warning"):
                failures |= {name: stats[name] for name in _FAILURE_STATS if stats.get(name)}
            for name in self._acceptance_names[index]:
                acceptance_sum += stats[name]
                acceptance_count += 1
            for name in self._evaluation_names[index]:
                evaluation_count += stats[name]
            evaluation_count += not self._evaluation_names[index]
        merged |= failures
        merged["accept"] = acceptance_sum / acceptance_count if acceptance_count else np.nan
        merged["n_evals"] = int(evaluation_count)
        return merged

    def get_step_stats(self, index: int, merged: Mapping[str, Any]) -> Stats:
        """Return the stats of step `index` from `merged`, under their original names."""
        return {name: merged[new] for name, new in self._names[index].items() if new in merged}


def _get_missing_value(declared: Any) -> Any:
    dtype = np.dtype(declared)
    value = {"f": np.nan, "b": False, "O": None}.get(dtype.base.kind, 0)
    return np.full(dtype.shape, value) if dtype.shape else value
