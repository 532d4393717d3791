"""An invalid step or invalid data raises an error that names the cause."""

import numpy as np
import pymc as pm
import pytest

import pymc_vb as vb

COUNTS = np.arange(4)


def draw_count(x):
    return {"x": pm.Poisson("x", x + 1)}


def observe_counts(data):
    return lambda x: {"x": x + pm.Poisson("y", 1, observed=data)}


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda x: x + 1, {}, r"must return a dict with the next value of each of \['x'\]"),
        (lambda x: {}, {}, r"does not return the compartments \['x'\]"),
        (lambda x: {"x": x, "z": x}, {}, r"returns \['z'\]"),
        (lambda x: {"x": x + COUNTS}, {}, r"'x' has shape \(\) in `init`.* shape \(4,\)"),
        (lambda state: state, {}, r"take each compartment and input by name, \['x'\]"),
        (lambda x: {"x": pm.Poisson.dist(x)}, {}, "unnamed poisson distribution"),
        (lambda x: {"x": 2 * pm.Poisson("x", x)}, {}, "'x' names both a compartment and"),
        (lambda x: {"x": pm.Poisson("x", x, dims="day")}, {}, "remove 'day' from its dims"),
        (lambda x: {"x": x + pm.Data("z", 1)}, {}, "Create the data 'z' outside"),
        (lambda x: {"x": pm.Poisson("y", COUNTS, observed=COUNTS)}, {}, "'y' has a time axis"),
        (observe_counts(COUNTS[:3]), {}, r"'y' have shape \(3,\), but 4 steps"),
        (observe_counts(np.array([1, np.nan, 0, 2])), {}, "'y' have missing values"),
        (draw_count, {"inputs": {"rate": [1, 2]}}, r"input 'rate' has shape \(2,\)"),
        (draw_count, {"inputs": {"x": COUNTS}}, r"\['x'\] are in both"),
        (draw_count, {"dims": "week"}, "no dimension 'week'"),
        (draw_count, {"dims": ("day", "age")}, "no dimension 'age'"),
        (draw_count, {"steps": 5}, "`steps` is 5, but the dimension 'day' has length 4"),
        (draw_count, {"steps": 0}, "must be a positive integer"),
        (draw_count, {"init": [1]}, "a dict with the initial value"),
    ],
)
def test_invalid_process_raises_and_adds_no_variable(step, options, message):
    with pm.Model(coords={"day": range(4)}) as model:
        with pytest.raises((ValueError, TypeError), match=message):
            vb.MarkovProcess(step, **{"init": {"x": 1}, "dims": "day"} | options)
        assert not model.named_vars


def test_nested_models_prefix_their_processes():
    with pm.Model() as model:
        for name in ("north", "south"):
            with pm.Model(name):
                path = vb.MarkovProcess(draw_count, {"x": 1}, steps=3)
    assert [rv.name for rv in model.free_RVs] == ["north::x", "south::x"]
    assert path["x"] is model["south::x"]
