"""The interface of latent blocks: swept coordinates with a tractable conditional distribution.

Dividing the joint density by that distribution gives the marginal density of the other
coordinates, on which the masses of modes and the jumps between them depend.
"""

from typing import Any

import numpy as np
from numba import types

from pymc_vb.core.compiled import Indices, get_struct_type, jit_function, make_index_constants
from pymc_vb.core.components import Mixture
from pymc_vb.core.histograms import HIGH, LOW
from pymc_vb.core.plugins import Plugin, evaluate_plugin
from pymc_vb.core.state import PROPOSAL_ROW, State, copy_row, evaluate_row

#: Operations of a latent block.
SCORE, DRAW = make_index_constants(2)


class LatentBlock(Plugin):
    """A normalised distribution of the swept coordinates `members`, given all other coordinates.

    Its compiled function is `apply(parameters, state, mixture, operation) -> float`. It returns the
    log probability of the members' values in PROPOSAL_ROW, which DRAW first replaces by a draw. If
    the distribution is undefined at that row, the function returns NaN and changes no value.
    """

    members: Indices

    @classmethod
    def get_signature(cls) -> Any:
        """Return the numba signature of the compiled function."""
        structs = cls.get_parameter_type(), get_struct_type(State), get_struct_type(Mixture)
        return types.float64(*structs, types.int64)


@jit_function
def apply_latent_block(state: State, mixture: Mixture, row: int, operation: int) -> float:
    """Apply `operation` to `row` through PROPOSAL_ROW; return the log probability, or NaN."""
    values, support = state.position[row, state.gradient.shape[1] :], state.support
    for j in range(values.size):  # an invalid category may index the terms' arrays out of bounds
        is_checked = state.has_exact_support[j] and not state.is_latent[j]
        if is_checked and not support[j, LOW] <= values[j] <= support[j, HIGH]:
            state.logp[row] = -np.inf
            return np.nan
    copy_row(state, row, PROPOSAL_ROW)
    log_probability = evaluate_plugin(state.latent_table, 0, (state, mixture, operation))
    if operation == DRAW:
        evaluate_row(state, PROPOSAL_ROW)
        copy_row(state, PROPOSAL_ROW, row)
    return log_probability
