"""A model's coordinates as a field and its hyperparameters, with products by the field's Hessian.

The structure is inferred from gradients, so it does not depend on how the model is written. An
error in it makes the transport map less efficient, and adds no bias.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from pymc_vb.core.compiled import IndexMatrix, Indices, Matrix, Vector, jit_function
from pymc_vb.core.transform import TransformProblem

MAX_HYPERPARAMETER_COUNT = 24  # the number of fitted points grows with it
MAX_DEGREE = 32  # neighbours of a coordinate in the field
MIN_RESPONSE = 1e-5  # Hessian entry, in conditional standard deviations, that counts as nonzero
_MIN_VARIABLE_SIZE = 16  # coordinates, for a variable to be part of the field
_SPACING = 1e-3  # conditional standard deviations, for a difference of gradients
_MIN_ULPS = 1e4  # units in the last place in that spacing, for four digits of the Hessian
_SCALING_ITERATION_COUNT = 3  # each takes the square root of a scale's relative error
_SCALING_PROBE_COUNT = 3  # in each iteration
_MAX_SCALE_CHANGE = 100.0  # in one iteration
_MAX_ORDER = 2  # of a recursion
_LAG_COUNT = 7  # entries of a Hessian column, to which a recursion is fitted
_MAX_MISFIT = 1e-8  # relative, of a recursion, which the differences preserve exactly
_MAX_SPREAD = 1e-4  # relative, of the entries of a constant column


class Recursion(NamedTuple):
    """A variable whose entries are the innovations of a path, as for `cumsum` or a linear `scan`.

    `line` has consecutive coordinates along its axis. The Hessian column of the last one is
    proportional to the recursion's impulse response at the others.
    """

    line: Indices
    order: int


@jit_function
def write_innovations(links: IndexMatrix, coefficients: Vector, path: Vector) -> None:
    """Subtract from each entry of `path` its predecessors' terms, in place.

    A row of `links` has an entry, a predecessor and a coefficient's index, by increasing entry.
    """
    for n in range(len(links) - 1, -1, -1):
        path[links[n, 0]] -= coefficients[links[n, 2]] * path[links[n, 1]]


@jit_function
def write_path(links: IndexMatrix, coefficients: Vector, innovations: Vector) -> None:
    """Convert `innovations` to the path in place, which inverts `write_innovations`."""
    for n in range(len(links)):
        innovations[links[n, 0]] += coefficients[links[n, 2]] * innovations[links[n, 1]]


@jit_function
def pull_back_innovations(links: IndexMatrix, coefficients: Vector, gradient: Vector) -> None:
    """Convert `gradient` in place from a gradient in the innovations to one in the path."""
    for n in range(len(links)):
        gradient[links[n, 1]] -= coefficients[links[n, 2]] * gradient[links[n, 0]]


class Field:
    """The density of the coordinates `indices`, as a path, given those at `hyper_indices`.

    Each row of `sums` selects a variable whose sum has a penalty, which adds a dense term of rank
    one to the Hessian. `scales` and `hyper_scales` estimate conditional standard deviations.
    """

    def __init__(self, problem: TransformProblem, position: Vector, scales: Vector) -> None:
        """Initialise at `position`, with all continuous coordinates in `indices`."""
        self.evaluate_density, self.rng = problem.evaluate_density, problem.rng
        self._probe_position, self.position = position.copy(), position.copy()
        self.indices, self.hyper_indices = np.arange(scales.size), np.zeros(0, np.int64)
        self.scales, self.hyper_scales = scales, np.zeros(0)
        self.recursions: list[Recursion] = []
        self.links, self.coefficients = np.zeros((0, 3), np.int64), np.zeros(0)
        self.sums, self.penalties = np.zeros((0, scales.size)), np.zeros(0)
        self.set_path(position[self.indices])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("evaluate_density", "rng"))

    def compute_path(self, position: Vector) -> Vector:
        """Return the path at the model's `position`."""
        self.set_hyperparameters(position[self.hyper_indices])
        path = position[self.indices]
        write_path(self.links, self.coefficients, path)
        return path

    @property
    def is_resolved(self) -> bool:
        """Whether the finite-difference steps exceed `_MIN_ULPS` ulps of the path."""
        return bool((_SPACING * self.scales > _MIN_ULPS * np.spacing(np.abs(self.path))).all())

    def evaluate_path(self, path: Vector) -> tuple[float, Vector, Vector]:
        """Return the logp at `path`, and its gradients in `path` and in the hyperparameters."""
        innovations = path.copy()
        write_innovations(self.links, self.coefficients, innovations)
        self.position[self.indices] = innovations
        logp, gradient = self.evaluate_density(self.position)
        by_path = gradient[self.indices]
        pull_back_innovations(self.links, self.coefficients, by_path)
        return logp, by_path, gradient[self.hyper_indices]

    def set_path(self, path: Vector) -> None:
        """Set `path` as the base point of Hessian products, and store its logp and gradients."""
        self.path, self.penalties = path, np.zeros(len(self.sums))
        self.logp, self.gradient, self.hyper_gradient = self.evaluate_path(path)

    def measure_penalties(self) -> None:
        """Set `penalties` to the curvature of each row of `sums`, which Hessian products omit."""
        self.penalties = np.zeros(len(self.sums))
        columns = [(self.compute_column(row.argmax()), row > 0) for row in self.sums]
        self.penalties = np.array([np.median(column[mask]) for column, mask in columns])

    def multiply_hessian(self, vector: Vector) -> Vector:
        """Return the negative Hessian times `vector`, whose entries must be of order `scales`."""
        logp, gradient, _ = self.evaluate_path(self.path + _SPACING * vector)
        product = (self.gradient - gradient) / _SPACING if logp > -np.inf else np.nan * vector
        if self.penalties.size:
            product -= (self.penalties * (self.sums @ vector)) @ self.sums
        return product

    def compute_column(self, index: int | np.integer) -> Vector:
        """Return column `index` of the negative Hessian."""
        vector = self.scales * (np.arange(self.scales.size) == index)
        return self.multiply_hessian(vector) / self.scales[index]

    def equilibrate_scales(self) -> None:
        """Update `scales` until the scaled Hessian has rows of about unit norm (Ruiz, 2001)."""
        for _ in range(_SCALING_ITERATION_COUNT):
            probes = self.rng.standard_normal((_SCALING_PROBE_COUNT, self.scales.size))
            products = [self.multiply_hessian(self.scales * probe) for probe in probes]
            ratios = (np.mean(np.square(products), axis=0) * self.scales**2) ** -0.25
            ratios = np.nan_to_num(ratios, nan=1 / _MAX_SCALE_CHANGE)
            self.scales = self.scales * np.clip(ratios, 1 / _MAX_SCALE_CHANGE, _MAX_SCALE_CHANGE)

    def set_hyperparameters(self, values: Vector) -> None:
        """Set the hyperparameters to `values`, and refit the `coefficients` of `recursions`."""
        self.position[self.hyper_indices] = self._probe_position[self.hyper_indices] = values
        if self.recursions:
            base, fits = self.evaluate_density(self._probe_position)[1].copy(), []
            for line, order in self.recursions:
                moved = self._probe_position.copy()
                moved[self.indices[line[-1]]] += _SPACING * self.scales[line[-1]]
                column = (base - self.evaluate_density(moved)[1])[self.indices]
                fits.append(_fit_recursion(column[line[:-1]], order)[0])
            self.coefficients = np.concatenate(fits)

    def classify_variables(self, shapes: tuple[tuple[int, ...], ...]) -> bool:
        """Move small or dense variables of `shapes` to `hyper_indices`; return True on success."""
        ends = np.cumsum([prod(shape) for shape in shapes])
        blocks = [x.reshape(s) for x, s in zip(np.split(self.indices, ends), shapes, strict=False)]
        is_field, sums, links = np.ones(self.indices.size, bool), [], [self.links]
        for block in sorted(blocks, key=np.size):
            can_move = (~is_field).sum() + block.size <= MAX_HYPERPARAMETER_COUNT
            if block.size < _MIN_VARIABLE_SIZE:
                is_field[block] = False
                continue
            middle = tuple(length // 2 for length in block.shape)
            column = self.compute_column(block[middle])
            response = np.abs(column * self.scales * self.scales[block[middle]])
            is_dense = (response[is_field] > MIN_RESPONSE).sum() > min(MAX_DEGREE, block.size / 2)
            offset = np.median(column[block])
            if np.quantile(np.abs(column[block] - offset), 0.6) < _MAX_SPREAD * offset:
                sums.append(np.isin(self.indices, block))
            elif (new_links := self._add_recursion(block, middle, column)) is not None:
                links.append(new_links)
            elif is_dense and can_move:
                is_field[block] = False
        if not is_field.any() or (~is_field).sum() > MAX_HYPERPARAMETER_COUNT:
            return False
        renumbered, table = is_field.cumsum() - 1, np.vstack(links)
        table[:, :2] = renumbered[table[:, :2]]
        self.links = table[np.argsort(table[:, 0], kind="stable")]
        self.recursions = [Recursion(renumbered[line], order) for line, order in self.recursions]
        self.indices, self.hyper_indices = np.flatnonzero(is_field), np.flatnonzero(~is_field)
        self.scales, self.hyper_scales = self.scales[is_field], self.scales[~is_field]
        self.sums = np.reshape(sums, (-1, is_field.size))[:, is_field].astype(float, order="C")
        self.set_hyperparameters(self.position[self.hyper_indices])
        self.set_path(self.path[is_field])
        self.measure_penalties()
        return self.logp > -np.inf

    def _add_recursion(
        self, block: np.ndarray, middle: tuple[int, ...], column: Vector
    ) -> IndexMatrix | None:
        """Add a recursion that fits `column` on an axis of `block`; return its links, or None."""
        for axis in np.flatnonzero(np.greater(middle, _LAG_COUNT)).tolist():
            lines = np.moveaxis(block, axis, -1)
            line = lines[middle[:axis] + middle[axis + 1 :]][: middle[axis] + 1][-_LAG_COUNT - 1 :]
            for order in range(1, _MAX_ORDER + 1):
                if column[line[0]] and _fit_recursion(column[line[:-1]], order)[1] < _MAX_MISFIT:
                    first = sum(recursion.order for recursion in self.recursions)
                    self.recursions.append(Recursion(line, order))
                    tables = [
                        np.broadcast_arrays(lines[..., lag:], lines[..., :-lag], first + lag - 1)
                        for lag in range(1, order + 1)
                    ]
                    return np.vstack([np.reshape(table, (3, -1)).T for table in tables])
        return None


def _fit_recursion(responses: Vector, order: int) -> tuple[Vector, float]:
    """Return the `order` autoregression coefficients of `responses`, and the relative error."""
    windows: Matrix = np.lib.stride_tricks.sliding_window_view(np.nan_to_num(responses), order + 1)
    coefficients = np.linalg.lstsq(windows[:, 1:], windows[:, 0])[0]
    error = np.linalg.norm(windows[:, 1:] @ coefficients - windows[:, 0])
    return coefficients, float(error / np.linalg.norm(windows[:, 0]))
