"""Compilation of the sampler as two tasks, which two workers can run in parallel."""

import numpy as np
from numba import types

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import get_struct_type
from pymc_vb.core.components import Mixture
from pymc_vb.core.local_moves import apply_local_moves
from pymc_vb.core.metric import Metric
from pymc_vb.core.mixture import draw_reference
from pymc_vb.core.plugins import compile_plugin
from pymc_vb.core.progress import Progress
from pymc_vb.core.state import TARGET_ROW, State
from pymc_vb.metrics import FACTORS
from pymc_vb.search.lanczos import run_lanczos
from pymc_vb.search.langevin import apply_langevin_steps
from pymc_vb.search.lbfgs import create_scratch, maximise_logp, screen_points


def load_compiled_code(context: WarmupContext, is_for_search: bool) -> Progress[None]:
    """Compile or load the search functions if `is_for_search`, and otherwise the local moves."""
    yield None
    state, d = context.state, context.dimension
    component = context.create_component(context.prior.origin, Metric(np.ones(d)))
    mixture = context.create_mixture([component])
    if not is_for_search:
        apply_local_moves(state, mixture, context.empty_buffer, TARGET_ROW, 1.0, 0, 1, 0)
        return
    empty_vector, empty_matrix = np.zeros(0), np.zeros((0, 0))
    screen_points(state, empty_matrix, empty_matrix, empty_vector)
    draw_reference.compile((get_struct_type(State), get_struct_type(Mixture), types.int64))  # type: ignore[attr-defined]
    if d and context.target.has_gradient:
        scratch = create_scratch(state)[:, :d].copy()
        maximise_logp(state, mixture, create_scratch(state), 0, 0.0, 0.0, empty_vector, True)
        apply_langevin_steps(state, mixture, scratch, 0)
        run_lanczos(state, mixture, empty_vector, scratch, empty_matrix)
    for kind in FACTORS if d > 1 else ():
        compile_plugin(kind)
