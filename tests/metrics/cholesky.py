"""A triangular factor, which exposes any code that assumes a symmetric root."""

import numpy as np

from pymc_vb.core.compiled import Cube
from pymc_vb.core.metric import CorrelationFactor, Metric


class CholeskyFactor(CorrelationFactor):
    matrices: Cube

    def __init__(self, correlation):
        root = np.linalg.cholesky(correlation)
        inverse = np.linalg.inv(root)
        self.matrices = np.array(
            [root, root.T, inverse, inverse.T, correlation, inverse.T @ inverse]
        )
        self.operation_count, self.log_determinant = root.size, np.log(np.diag(root)).sum()
        self.pack_fields()

    @classmethod
    def fit_factor(cls, problem):
        return cls(np.cov(problem.positions.T))

    def compute_diagonal(self, operation):
        return np.diag(self.matrices[operation])


@CholeskyFactor.implement
def apply_cholesky(factor, operation, vector, output):
    for i in range(vector.size):
        output[i] = 0.0
        for j in range(vector.size):
            output[i] += factor.matrices[operation, i, j] * vector[j]


def build_cholesky_metric(covariance):
    scale = np.sqrt(np.diag(covariance))
    return Metric(scale, CholeskyFactor(covariance / np.outer(scale, scale)))
