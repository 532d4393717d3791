"""Symmetries that map one mode onto another, for use where components fit poorly."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Indices, Matrix
from pymc_vb.core.state import SEARCH_ROW
from pymc_vb.search.result import ModeSearchResult
from pymc_vb.search.starts import draw_symmetric_image

_ATTEMPT_COUNT = 300  # random signed permutations to test, at one evaluation each
#: nats; an approximate symmetry is valid, since the move has a Metropolis test
_LOGP_TOLERANCE = 1.0


def find_symmetries(context: WarmupContext, result: ModeSearchResult) -> tuple[Matrix, Indices]:
    """Return signed permutations that preserve the density, and each `result` label's orbit.

    Each row has the signed, 1-based source index of every coordinate. Inverses are included.
    """
    state, modes = context.state, result.modes
    identity = np.arange(1.0, state.position.shape[1] + 1)
    links, maps = np.eye(len(result.visit_counts)), []
    for attempt in range(_ATTEMPT_COUNT if context.dimension else 0):
        mode = modes[attempt % len(modes)]
        permutation = draw_symmetric_image(identity, context.structure.real_shapes, context.rng)
        draw = mode.draws[-1]
        sources = np.abs(permutation).astype(int) - 1
        image = np.sign(permutation) * draw[sources]
        if abs(state.set_position(SEARCH_ROW, image) - mode.logps[-1]) < _LOGP_TOLERANCE:
            other = max(
                modes, key=lambda candidate: candidate.compute_component_logp(context, image)
            )
            if not links[mode.label, other.label]:
                links[mode.label, other.label] = links[other.label, mode.label] = 1
                inverse = np.empty_like(permutation)
                inverse[sources] = np.sign(permutation) * identity
                maps += [permutation, inverse]
    return np.reshape(maps, (-1, identity.size)), connected_components(links)[1]
