"""Metrics: a diagonal scale, and a correlation factor that a plugin provides."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numba import types

from pymc_vb.core.compiled import Matrix, Vector, make_index_constants
from pymc_vb.core.plugins import Plugin
from pymc_vb.core.structure import ModelStructure

#: Operations on a factor L: products with L, Lᵀ, L⁻¹, L⁻ᵀ, L Lᵀ and (L Lᵀ)⁻¹.
ROOT, ROOT_TRANSPOSE, INVERSE_ROOT, INVERSE_ROOT_TRANSPOSE, COVARIANCE, PRECISION = (
    make_index_constants(6)
)
NORMAL_ENTROPY = (1 + np.log(2 * np.pi)) / 2  # nats, of one standard normal coordinate
OPERATION_COST = 2e-4  # microseconds for a multiply-add in a vectorised loop


class FactorProblem(NamedTuple):
    """The input of `CorrelationFactor.fit_factor`: centred rows, standardised by the diagonal."""

    structure: ModelStructure
    positions: Matrix
    #: None if the density has no gradient, or is not smooth.
    gradients: Matrix | None
    #: Microseconds in one gradient evaluation, and the microseconds that the fit may take.
    eval_cost: float
    budget: float
    #: Whether the user requires a dense metric, regardless of its cost.
    require_dense: bool = False


class CorrelationFactor(Plugin):
    """A square matrix L, which need not be symmetric.

    Its compiled function is `apply(parameters, operation, vector, output) -> None`, where `output`
    does not alias `vector`.
    """

    #: The multiply-add operations in one product with L.
    operation_count = 0
    #: log |det L|.
    log_determinant = 0.0
    #: The number of individually fitted directions of a low-rank factor, or 0 for other factors.
    rank = 0

    @classmethod
    def get_signature(cls) -> Any:
        """Return the numba signature of the compiled function."""
        vector = types.float64[::1]
        return types.none(cls.get_parameter_type(), types.int64, vector, vector)

    @classmethod
    def fit_factor(cls, problem: FactorProblem) -> Self | None:
        """Return a factor fitted to `problem`, or None if a diagonal metric is sufficient."""
        raise NotImplementedError

    def compute_diagonal(self, operation: int) -> Vector:
        """Return the diagonal of L Lᵀ (COVARIANCE) or of its inverse (PRECISION)."""
        raise NotImplementedError

    def multiply_rows(self, operation: int, rows: np.ndarray) -> np.ndarray:
        """Return `operation` applied to `rows`, which is a vector or a matrix of row vectors."""
        vectors, output = np.array(rows, order="C", ndmin=2), np.empty(rows.shape)
        for vector, product in zip(vectors, output.reshape(vectors.shape), strict=True):
            self.compiled_function(self, operation, vector, product)
        return output

    def limit_rank(self, max_rank: int) -> Self | None:
        """Return an approximation of this factor whose `rank` is at most `max_rank`."""
        return self


@dataclass(frozen=True)
class Metric:
    """The covariance D L Lᵀ D, where `scale` is the diagonal of D and `factor` is L."""

    scale: Vector
    factor: CorrelationFactor | None = None

    def apply_factor(self, operation: int, rows: np.ndarray) -> np.ndarray:
        """Return `operation` of `factor` applied to `rows`, or `rows` if `factor` is None."""
        return self.factor.multiply_rows(operation, rows) if self.factor else rows

    def whiten_offsets(self, offsets: np.ndarray) -> np.ndarray:
        """Return `offsets` from the centre in coordinates whose covariance is the identity."""
        return self.apply_factor(INVERSE_ROOT, offsets / self.scale)

    def unwhiten_offsets(self, whitened: np.ndarray) -> np.ndarray:
        """Return the offsets that `whiten_offsets` maps to `whitened`."""
        return self.apply_factor(ROOT, whitened) * self.scale

    def whiten_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Return `gradients` in the whitened coordinates."""
        return self.apply_factor(ROOT_TRANSPOSE, gradients * self.scale)

    def limit_rank(self, max_rank: int) -> "Metric":
        """Return this metric with a factor of rank at most `max_rank`. Rank 0 is diagonal."""
        factor = self.factor.limit_rank(max_rank) if self.factor and max_rank else None
        return self if factor is self.factor else Metric(self.scale, factor)

    @property
    def marginal_sd(self) -> Vector:
        """The standard deviation of each coordinate."""
        return self.scale * (self.factor.compute_diagonal(COVARIANCE) ** 0.5 if self.factor else 1)

    @property
    def conditional_sd(self) -> Vector:
        """The standard deviation of each coordinate, conditional on all other coordinates."""
        return self.scale / (self.factor.compute_diagonal(PRECISION) ** 0.5 if self.factor else 1)

    @property
    def log_volume(self) -> float:
        """Half the log determinant of the covariance."""
        return float(np.log(self.scale).sum() + (self.factor.log_determinant if self.factor else 0))

    @property
    def entropy(self) -> float:
        """The entropy of a normal distribution with this covariance, in nats."""
        return self.log_volume + self.scale.size * NORMAL_ENTROPY
