"""Integrating the latent block out of the log densities of draws."""

import numpy as np

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Flags, Matrix, Vector
from pymc_vb.core.components import Mixture
from pymc_vb.core.latent_block import SCORE, apply_latent_block
from pymc_vb.core.state import PROPOSAL_ROW


def score_latent_values(
    context: WarmupContext, mixture: Mixture, positions: Matrix
) -> tuple[Flags, Vector]:
    """Return the latent block's mask of swept coordinates, and its logps at `positions`.

    The logps are conditional. Both results are zero unless a block is defined at all `positions`.
    """
    state, logps = context.state, np.zeros(len(positions))
    for index, position in enumerate(positions if len(state.latent_table) else ()):
        state.position[PROPOSAL_ROW] = position
        logps[index] = apply_latent_block(state, mixture, PROPOSAL_ROW, SCORE)
        if not np.isfinite(logps[index]):
            return np.zeros_like(state.is_latent), np.zeros_like(logps)
    return state.is_latent, logps
