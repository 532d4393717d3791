"""The tables that assess a fit."""

import numpy as np
import xarray as xr

from notebooks import assessment


def test_convergence_table_reports_worst_element():
    values = np.random.default_rng(0).normal(size=(2, 4, 1000, 3))
    values[1, 0, :, 2] += 1
    dims = ("chain", "draw", "town")
    posterior = xr.Dataset({"good": (dims, values[0]), "bad": (dims, values[1])})
    table = assessment.tabulate_convergence(posterior)
    assert table.passes.to_dict() == {"good": True, "bad": False}
