"""The forward-backward algorithm for a hidden Markov chain, as an Op."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable

from pymc_vb.density.digest import hash_source_files


class ForwardBackward(Op):
    """Sums a chain's paths, given the log weight `[i, j, t]` of state j at time t after state i.

    The state before the first time is 0. The outputs are the log of the sum and its gradient,
    which has the probability of each pair of consecutive states. A weight that is NaN counts as 0.
    """

    __props__ = ()

    def make_node(self, log_weights: Variable) -> Apply:
        """Return a node with a scalar output, and one with the type of `log_weights`."""
        return Apply(self, [log_weights], [pt.dscalar(), log_weights.type()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        """Evaluate `node` on `inputs` in Python, for constant folding."""
        outputs[0][0], outputs[1][0] = _sum_paths(inputs[0])

    def infer_shape(self, *arguments: Any) -> Any:
        """Return the shapes of the outputs."""
        return [(), arguments[-1][0]]

    def pullback(self, inputs: Any, outputs: Any, gradients: Any) -> list[Variable]:
        """Return the gradient through the first output. A log density uses no other output."""
        return [gradients[0] * outputs[1]]


def _sum_paths(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log sum and pair probabilities of `log_weights`, filtered without underflow."""
    k, _, length = log_weights.shape
    pairs, buffer = np.empty((k, k, length)), np.empty((2, k))
    previous, current = buffer[0], buffer[1]
    for j in range(k):
        previous[j] = -np.inf if j else 0.0
    for t in range(length):
        for j in range(k):
            maximum, total = -np.inf, 0.0
            for i in range(k):
                value = previous[i] + log_weights[i, j, t]
                pairs[i, j, t] = value = value if value < np.inf else -np.inf
                maximum = max(maximum, value)
            for i in range(k):
                value = pairs[i, j, t]
                pairs[i, j, t] = value = 1.0 if value == maximum else np.exp(value - maximum)
                total += value
            for i in range(k):
                pairs[i, j, t] /= total  # the probability of i at time t - 1, given j at time t
            current[j] = maximum + np.log(total)
        previous, current = current, previous
    maximum, total = -np.inf, 0.0
    for j in range(k):
        maximum = max(maximum, previous[j])
    for j in range(k):
        total += np.exp(previous[j] - maximum)
    for j in range(k):
        current[j] = np.exp(previous[j] - maximum) / total
    for t in range(length - 1, -1, -1):
        for i in range(k):
            previous[i] = 0.0
            for j in range(k):
                pairs[i, j, t] *= current[j]
                previous[i] += pairs[i, j, t]
        previous, current = current, previous
    return np.array(maximum + np.log(total)), pairs


def make_numba_function(op: ForwardBackward, **_: Any) -> tuple[Callable[..., Any], str]:
    """Return the numba function of `op`, and its key in the disk cache."""
    key = hash_source_files(__file__)
    return numba.njit(_sum_paths, error_model="numpy"), key
