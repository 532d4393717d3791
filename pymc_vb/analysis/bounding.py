"""Evidence that a sampler is not variance bounding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_vb.analysis.probing import probe_step
from pymc_vb.diagnostics.draws import Coords, Draws, Names, read_draws
from pymc_vb.diagnostics.gap import MIN_DRAWS
from pymc_vb.diagnostics.signs import (
    Sign,
    detect_long_hold,
    detect_shrinking_gap,
    detect_slow_tail,
    detect_unusable_draws,
)

#: Signs that a slow but variance bounding chain also shows. Only probing can override them.
AMBIGUOUS_SIGNS = ("slow_tail", "long_hold")
VERDICT_EVIDENCE = (
    "There is evidence against variance bounding, so some Monte Carlo error bars may have no "
    "central limit theorem behind them."
)
VERDICT_NO_EVIDENCE = (
    "No evidence against variance bounding was found. Draws can refute it but never prove it: "
    "they say nothing of regions that no chain reached."
)
VERDICT_NO_PROBED_EVIDENCE = (
    "No evidence against variance bounding was found, in the draws or by probing the step beyond "
    "them. That can refute it but never prove it: the probes follow only the coordinate axes."
)


def variance_bounding(
    data: Any,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords = None,
    *,
    step: Any = None,
    model: Any = None,
) -> xr.Dataset:
    """Test for evidence that the sampler is not variance bounding.

    A reversible chain has a central limit theorem for every square-integrable function exactly
    when it is variance bounding. Draws can refute that property but cannot prove it.

    Parameters
    ----------
    data, sample_dims, group, var_names, filter_vars, coords
        The draws and their selection, as for :func:`icc`. Each chain needs 50 draws, and 200
        for the sign "shrinking_gap".
    step : step method or list of them, optional
        The `step` argument of ``pm.sample``. A copy with the first chain's final tuning is started
        from points beyond the sampled range, to measure its rate of return. `data` must then be
        the whole result of that run. Probes that pass override the signs "slow_tail" and
        "long_hold".
    model : Model, optional
        The model of `step`, if `step` is a PyMC step method and the model is not in context.

    Returns
    -------
    Dataset
        ``evidence_against``, and a ``verdict`` as text. Along ``sign`` are the signs found,
        each with its ``parameter``, ``reason`` and ``remedy``. They are "non_finite", "frozen",
        "slow_tail", "long_hold" and "shrinking_gap", and given a step "sticks_far_out" and
        "diffuses_far_out".

    References
    ----------
    Roberts and Rosenthal (2008). Variance bounding Markov chains, Theorems 7 and 14.
    """
    draws = read_draws(data, sample_dims, group, var_names, filter_vars, coords, MIN_DRAWS)
    return assess_bounding(data, draws, step, model)


def assess_bounding(data: Any, draws: Draws, step: Any, model: Any) -> xr.Dataset:
    """Return the result of :func:`variance_bounding` for `draws`, which were read from `data`."""
    detectors = (detect_unusable_draws, detect_slow_tail, detect_long_hold, detect_shrinking_gap)
    draw_signs = [sign for detect in detectors if (sign := detect(draws))]
    if step is None:
        return _summarise_signs(draw_signs, VERDICT_NO_EVIDENCE)
    signs, passed_names = probe_step(data, step, model, draws.dataset.data_vars)
    bounded = draws.labels[np.isin(draws.parameters["variable"].values, list(passed_names))]
    signs += [
        sign
        for sign in draw_signs
        if not (sign.name in AMBIGUOUS_SIGNS and sign.parameter in bounded)
    ]
    return _summarise_signs(signs, VERDICT_NO_PROBED_EVIDENCE)


def _summarise_signs(signs: Sequence[Sign], default_verdict: str) -> xr.Dataset:
    names, *columns = np.array(signs, str).reshape(len(signs), len(Sign._fields)).T
    verdict = VERDICT_EVIDENCE if signs else default_verdict
    details = {name: ("sign", text) for name, text in zip(Sign._fields[1:], columns, strict=True)}
    variables = {"evidence_against": bool(signs), "verdict": verdict, **details}
    return xr.Dataset(variables, coords={"sign": names})
