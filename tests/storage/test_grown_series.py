"""The values that a warm start gives to the new entries of a longer variable."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

from pymc_vb.density.unconstrain import SAMPLE_DIM, _align_entries


@pytest.mark.parametrize("is_random_walk", [False, True])
def test_new_entries_extend_each_draw_with_its_scale(is_random_walk):
    rng = np.random.default_rng(0)
    scales = np.repeat([0.1, 1.0], 500)[:, None, None]
    old = scales * rng.normal(size=(1000, 2, 60))
    old = old.cumsum(2) if is_random_walk else old
    with pm.Model() as model:
        rv = pm.Normal("x", shape=(2, 63))
    values = _align_entries(model, rv, xr.DataArray(old, dims=(SAMPLE_DIM, "a", "b")), (2, 63))
    np.testing.assert_array_equal(values[..., :60], old)
    innovations = (np.diff(values) if is_random_walk else values)[..., -3:] / scales
    np.testing.assert_allclose(innovations.reshape(2, -1, 3).std(1), 1, atol=0.12)
