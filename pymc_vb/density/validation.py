"""Run-time comparison of the compiled log density, and of its sweep terms, with PyMC's own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph import Variable

from pymc_vb.core.compiled import Indices, Vector
from pymc_vb.core.target import Target
from pymc_vb.density.layout import Point
from pymc_vb.density.rewriting import stabilise_graph

ABSOLUTE_TOLERANCE = 1e-3  # nats; changes a probability by 0.1%
#: Fraction of the terms' summed magnitude. PyTensor rounds small constants to float32.
RELATIVE_TOLERANCE = 1e-6
PERTURBATION_ULPS = (-64, -9, 17, 41)  # offsets of the inputs that measure rounding noise
NOISE_FACTOR = 10  # tolerance over the range of the log density at those offsets
#: Raised by an unoptimised graph for an invalid parameter, index or matrix, or a missing `perform`.
EVALUATION_ERRORS = (ValueError, IndexError, ArithmeticError, AssertionError, NotImplementedError)


class ReferenceDensity:
    """PyMC's log density, the sum of `factors`, for the model's current data.

    The unoptimised graph is interpreted first, which takes milliseconds. It is not numerically
    stabilised, so a difference counts only if `model.compile_logp()` confirms it.
    """

    def __init__(self, model: pm.Model, factors: Sequence[Variable]) -> None:
        self._model, self._factors = model, list(factors)

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": self._model, "_factors": self._factors}

    @cached_property
    def _interpreted_factors(self) -> Callable[..., list[np.ndarray]]:
        mode = Mode("py", "minimum_compile")
        return pytensor.function(
            self._model.value_vars, self._factors, mode=mode, on_unused_input="ignore"
        )

    @cached_property
    def _compiled_logp(self) -> Callable[[Point], np.ndarray]:
        # PyMC's log gammas and matrix exponentials are rounding noise at large values.
        values = self._model.value_vars
        parameters = [value for value in values if value.dtype.startswith("float")]
        (logp,) = stabilise_graph([self._model.logp()], parameters)
        with self._model:
            return self._model.compile_fn(logp, inputs=values, on_unused_input="ignore")

    def find_mismatch(self, point: Point, actual: float) -> str | None:
        """Return a message if `actual` differs from PyMC's log density at `point`, or None."""
        point = {value.name: point[value.name] for value in self._model.value_vars}
        terms = np.array([np.nan])
        with suppress(*EVALUATION_ERRORS):
            factors = self._interpreted_factors(*point.values())
            terms = np.concatenate([np.ravel(factor) for factor in factors], dtype=float)
        tolerance = _compute_tolerance(terms)
        if _is_close(actual, terms.sum(), tolerance):
            return None

        def compute_logp(ulps: int) -> float:
            with suppress(*EVALUATION_ERRORS):
                return float(
                    self._compiled_logp({k: _perturb_value(v, ulps) for k, v in point.items()})
                )
            return np.nan

        expected = compute_logp(0)
        tolerance = max(tolerance, _compute_tolerance(np.array([expected])))
        if np.isnan(expected) or _is_close(actual, expected, tolerance + _get_noise(compute_logp)):
            return None
        return f"the compiled log density is {actual:.10g} where PyMC's is {expected:.10g}"


def find_term_mismatch(
    target: Target, logp: Callable[[Vector], float], first: Vector, second: Vector
) -> str | None:
    """Return a message if a move from `first` changes the sweep terms and `logp` unequally.

    Kernels propose from the terms, and assume that a unit affects only its terms in the sweep plan.
    """
    write_terms = target.write_terms
    if write_terms is None or (first_logp := logp(first)) == -np.inf:
        return None

    def compute_terms(position: Vector) -> Vector:
        terms = np.zeros(target.structure.term_count)
        write_terms(position, terms, target.memory)
        return terms

    first_terms = compute_terms(first)
    for moved, indices in _generate_moves(target, first, second):
        if (expected := logp(moved) - first_logp) == -np.inf:
            continue
        terms = np.array([first_terms, compute_terms(moved)])[:, indices]
        actual, tolerance = (terms[1] - terms[0]).sum(), _compute_tolerance(first_terms, terms)
        if _is_close(actual, expected, tolerance):
            continue
        for position in (first, moved):
            tolerance += _get_noise(lambda ulps, x=position: logp(_perturb_real(target, x, ulps)))  # type: ignore[misc]
        if not _is_close(actual, expected, tolerance):
            return f"the sweep terms change by {actual:.10g} and the log density by {expected:.10g}"
    return None


def _generate_moves(
    target: Target, first: Vector, second: Vector
) -> Iterator[tuple[Vector, Indices]]:
    """Yield `second`, then `first` with one unit of each group taken from `second`.

    Each position is paired with the indices of the terms that the sweep plan allows to change.
    """
    structure, offset = target.structure, target.structure.n_continuous
    yield second, np.arange(structure.term_count)
    for plan in filter(None, [structure.sweep_plan, *(c.colouring for c in structure.chain_plans)]):
        starts, term_starts = plan.unit_starts, plan.term_starts
        differs = np.logical_or.reduceat((first != second)[offset + plan.members], starts[:-1])
        for start, stop in pairwise(plan.group_starts):
            for unit in start + np.flatnonzero(differs[start:stop])[:1]:
                members, moved = (
                    offset + plan.members[starts[unit] : starts[unit + 1]],
                    first.copy(),
                )
                moved[members] = second[members]
                yield moved, plan.term_indices[term_starts[unit] : term_starts[unit + 1]]


def _compute_tolerance(*terms: np.ndarray) -> float:
    magnitude = sum(np.abs(array[np.isfinite(array)]).sum() for array in terms)
    return ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * magnitude


def _is_close(actual: float, expected: float, tolerance: float) -> bool:
    """Return whether `actual` is within `tolerance` of `expected`, or both are non-finite."""
    return abs(actual - expected) <= tolerance or not np.isfinite([actual, expected]).any()


def _get_noise(compute_logp: Callable[[int], float]) -> float:
    """Return the tolerance for cancellation within a term, from `compute_logp` at ulp offsets."""
    values = np.array([compute_logp(ulps) for ulps in PERTURBATION_ULPS])
    return NOISE_FACTOR * float(np.ptp(values)) if np.isfinite(values).all() else 0.0


def _perturb_value(value: np.ndarray, ulps: int) -> np.ndarray:
    return np.asarray(value + ulps * np.spacing(value)) if value.dtype.kind == "f" else value


def _perturb_real(target: Target, position: Vector, ulps: int) -> Vector:
    real, discrete = np.split(position, [target.structure.n_continuous + target.structure.n_real])
    return np.concatenate([_perturb_value(real, ulps), discrete])
