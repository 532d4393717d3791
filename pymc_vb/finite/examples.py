"""Example 9 of Roberts and Rosenthal, corrected."""

from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse


class Example(NamedTuple):
    """Two kernels on `states` with the stationary distribution `law`, where P1 dominates P2."""

    states: np.ndarray
    law: np.ndarray
    P1: sparse.csr_array
    P2: sparse.csr_array


def example_9(radius: int = 100, keep: Literal["P1", "P2"] = "P1") -> Example:
    """Return two random walks on the integers, where P₁ Peskun-dominates P₂ and may be periodic.

    As printed, P₁ does not preserve ``π(m) = 2^-|m| / 3``, so either P₁ or π must change.

    Parameters
    ----------
    radius : int, default 100
        The states are -radius to radius. A move out of that range is rejected.
    keep : {"P1", "P2"}, default "P1"
        The kernel that is unchanged. With "P1", `law` is π(0) = 1/4 and
        ``π(m) = (3/8) 2^-|m|``, its Metropolis kernel is P₂ = I/4 + 3P₁/4, as printed.
        With "P2", `law` is the paper's π, and P₁ holds at 0 with probability 1/3. P₁ still
        dominates P₂ but is no longer periodic.

    Returns
    -------
    Example
        The named tuple ``(states, law, P1, P2)``, with sparse kernels.

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, Example 9.
    """
    if not isinstance(radius, Integral) or radius < 1:
        raise ValueError(f"radius must be an integer ≥ 1, got {radius!r}.")
    if keep not in ("P1", "P2"):
        raise ValueError(f'keep must be "P1" or "P2", got {keep!r}.')
    states = np.arange(-int(radius), int(radius) + 1)
    origin_exit = 1 / 2 if keep == "P1" else 1 / 3
    up_probability = np.select([states < 0, states == 0], [2 / 3, origin_exit], 1 / 3)[:-1]
    is_end = np.abs(states) == radius
    hold_probability = np.select([is_end, states == 0], [1 / 3, 1 - 2 * origin_exit], 0)
    P1 = sparse.diags_array(
        [up_probability[::-1], hold_probability, up_probability], offsets=[-1, 0, 1], format="csr"
    )
    P2 = sparse.csr_array(sparse.eye_array(len(states)) / 4 + 3 * P1 / 4)
    weights = np.where(states == 0, 1, 3 * origin_exit * 0.5 ** np.abs(states))
    return Example(states, weights / weights.sum(), P1, P2)
