"""This package's uses of the private interfaces of PyMC and PyTensor."""

import sys
import traceback
from typing import Any

import pymc as pm
from pymc.distributions.distribution import _support_point as support_point_dispatcher
from pymc.distributions.transforms import _default_transform as default_transform_dispatcher
from pymc.initial_point import make_initial_point_expression, make_initial_point_fn
from pymc.logprob.abstract import _logprob as logprob_dispatcher
from pymc.logprob.rewriting import cleanup_ir_rewrites_db
from pytensor.graph import Variable
from pytensor.graph.replace import _vectorize_node as vectorise_node

__all__ = [
    "cleanup_ir_rewrites_db",
    "default_transform_dispatcher",
    "get_initial_point_request",
    "logprob_dispatcher",
    "make_initial_point_expression",
    "support_point_dispatcher",
    "vectorise_node",
]


def get_initial_point_request() -> tuple[pm.Model, dict[Variable, Any]] | None:
    """Return the model and `initval`s of the enclosing `make_initial_point_fn` call, or None.

    PyMC passes only a variable's parents to `support_point`, but a feasible path also depends on
    its observed descendants.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is make_initial_point_fn.__code__:
            return frame.f_locals["model"], frame.f_locals["initval_strats"]
    return None
