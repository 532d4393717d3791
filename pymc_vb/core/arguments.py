"""Validation of the numeric arguments of public functions."""

from numbers import Integral, Real
from typing import Any

import numpy as np


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise ValueError unless `value` is None or an integer of at least `minimum`."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if value is not None and not (is_integer and value >= minimum):
        raise ValueError(
            f"{name} must be a whole number of at least {minimum}, not {value!r}. "
            "Leave it out for the default."
        )


def check_between(name: str, value: Any, low: float, high: float = np.inf) -> None:
    """Raise ValueError unless `value` is None or a number strictly between `low` and `high`."""
    if value is not None and not (isinstance(value, Real) and low < float(value) < high):
        limits = f"above {low}" if high == np.inf else f"between {low} and {high}"
        raise ValueError(
            f"{name} must be a finite number {limits}, not {value!r}. Leave it out for the default."
        )
