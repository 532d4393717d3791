"""Synthetic runs: TAHMC's sample stats around draws that a test generates."""

import arviz as az
import numpy as np


def build_labelled_run(posterior, labels, **stats):
    n_modes = labels.max() + 1
    stats = {
        "mode": labels, "n_modes": n_modes, "n_shared_modes": n_modes, "mode_hits": 10,
        "n_scouts": 10 * n_modes, "unseen_share": 0.0, "modes_listed": True, "vb_format": 2,
        "transitions": 1, "round_trips": 0,
    } | stats  # fmt: skip
    stats = {name: np.broadcast_to(value, labels.shape).copy() for name, value in stats.items()}
    return az.from_dict({"posterior": posterior, "sample_stats": stats})
