"""The step-size adapter that every kernel shares."""

from math import exp, sqrt

import numpy as np

from pymc_vb.core.components import Mixture

GAIN = 2.0  # a first rejection reduces the step size about fivefold
_GAIN_DECAY = 0.75  # exponent; convergence requires one between 1/2 and 1
_MAX_LOG_CHANGE = 2.0  # in the log step size, from one batch of moves
_MIN_STEP_SIZE = 1e-100  # prevents underflow if every move is rejected


class StepSizeAdapter:
    """Adapts the step sizes of `mixture` to the `target` acceptance, up to `max_sizes`.

    This is stochastic approximation with Kesten's (1958) rule: the gain falls only when the error
    changes sign, so the gain stays constant while a large error is corrected. A component with a
    gain of zero is not adapted.
    """

    def __init__(self, mixture: Mixture, target: float, max_sizes: np.ndarray) -> None:
        self._mixture, self._target, self._max_sizes = mixture, target, max_sizes.tolist()
        self._errors = [0.0] * len(mixture.components)
        mixture.attempt_counts[:] = mixture.acceptance_sums[:] = 0

    def update(self) -> None:
        """Update the step sizes from the acceptances recorded in `mixture` since the last call."""
        mixture = self._mixture
        for k in mixture.attempt_counts.nonzero()[0].tolist():
            component, attempts = mixture.components[k], mixture.attempt_counts.item(k)
            error = mixture.acceptance_sums.item(k) / attempts - self._target
            mixture.attempt_counts[k] = mixture.acceptance_sums[k] = 0
            if component.gain:
                component.reversals += error * self._errors[k] < 0
                self._errors[k] = error
                # The standard error of a batch mean falls as the square root of its size.
                change = (
                    component.gain
                    * sqrt(attempts)
                    * error
                    / (1 + component.reversals) ** _GAIN_DECAY
                )
                step = mixture.step.item(k) * exp(
                    min(max(change, -_MAX_LOG_CHANGE), _MAX_LOG_CHANGE)
                )
                mixture.step[k] = component.step = min(
                    max(step, _MIN_STEP_SIZE), self._max_sizes[k]
                )
