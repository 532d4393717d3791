"""The user's options, which override adaptation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_vb.core.arguments import check_between, check_count
from pymc_vb.core.compiled import Vector

DEFAULT_MAX_RUNG_COUNT = 32  # maximum length of an adapted ladder
METRICS = ("auto", "diagonal", "low_rank", "dense")


@dataclass(frozen=True)
class Settings:
    """The options documented in `TAHMC`. Warm-up adapts each option that is None."""

    reference: str = "auto"
    temperatures: Any = None
    n_temperatures: int | None = None
    max_temperature: float | None = None
    target_tau: float = 10.0
    step_size: float | None = None
    path_length: float | None = None
    metric: Any = "auto"
    target_accept: float | None = None
    scouts: int | None = None
    transitions: int | None = None

    def __post_init__(self) -> None:
        if self.reference not in ("auto", "flat"):
            raise ValueError(f"reference must be 'auto' or 'flat', not {self.reference!r}.")
        if isinstance(self.metric, str) and self.metric not in METRICS:
            raise ValueError(
                f"metric must be one of {METRICS}, a vector of variances or a covariance matrix, "
                f"not {self.metric!r}."
            )
        check_count("n_temperatures", self.n_temperatures)
        check_count("transitions", self.transitions)
        check_count("scouts", self.scouts, 0)
        check_between("step_size", self.step_size, 0)
        check_between("path_length", self.path_length, 0)
        check_between("target_accept", self.target_accept, 0, 1)
        check_between("target_tau", self.target_tau, 1)
        if self.max_temperature not in (1, np.inf):
            check_between("max_temperature", self.max_temperature, 1)
        if self.temperatures is not None:
            self._check_temperatures()
        if (self.top_temperature == 1 and (self.rung_count or 1) > 1) or (
            self.rung_count == 1 and (self.top_temperature or 1) > 1
        ):
            raise ValueError(
                "A ladder has one temperature exactly when its hottest is 1. "
                "Change n_temperatures or max_temperature."
            )
        if self.reference == "flat" and self.top_temperature == np.inf:
            raise ValueError(
                "A flat reference has no distribution at an infinite temperature. "
                "Give a finite top temperature, or use reference='auto'."
            )

    def _check_temperatures(self) -> None:
        if self.n_temperatures is not None or self.max_temperature is not None:
            raise ValueError(
                "temperatures already fixes n_temperatures and max_temperature. "
                "Give one or the other."
            )
        temperatures = np.asarray(self.temperatures, dtype=float)
        if (
            temperatures.ndim != 1
            or temperatures[:1].tolist() != [1]
            or not (temperatures[1:] > temperatures[:-1]).all()
        ):
            raise ValueError(
                f"temperatures must start at 1 and rise, as in [1, 3, 10], not {self.temperatures}."
            )

    @property
    def beta(self) -> Vector | None:
        """The inverse of `temperatures`, or None if `temperatures` is None."""
        return None if self.temperatures is None else 1 / np.asarray(self.temperatures, float)

    @property
    def rung_count(self) -> int | None:
        """The number of temperatures, or None if warm-up adapts it."""
        return self.n_temperatures if self.temperatures is None else len(self.temperatures)

    @property
    def top_temperature(self) -> float | None:
        """The maximum temperature, or None if warm-up adapts it."""
        if self.temperatures is not None:
            return float(np.max(self.temperatures))
        return self.max_temperature or (1.0 if self.n_temperatures == 1 else None)

    @property
    def max_rung_count(self) -> int:
        """The maximum rung count, which is the length of the per-rung sample stats."""
        return max(self.rung_count or 0, DEFAULT_MAX_RUNG_COUNT)
