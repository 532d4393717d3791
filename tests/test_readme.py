"""The README's example runs, and gives the weights that it claims."""

import re
from pathlib import Path

import numpy as np
from scipy import stats

import pymc_vb as vb


def test_readme_example_gives_stated_weights():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    namespace = {}
    exec(example.replace("vb.TAHMC())", "vb.TAHMC(), random_seed=1)"), namespace)

    x = np.linspace(-5, 5, 10_000)
    density = stats.norm.pdf(x, 1, 2) * stats.norm.pdf(9, x**2, 0.5)
    exact = density[x > 0].sum() / density.sum()
    assert f"{exact:.2f} and {1 - exact:.2f}" in example
    dominant_mode = vb.modes(namespace["idata"]).isel(mode=0)
    assert abs(dominant_mode["weight"] - exact) < 4.5 * dominant_mode["weight_se"]
