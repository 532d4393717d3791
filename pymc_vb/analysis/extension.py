"""Adding draws to a finished run."""

import warnings
from contextlib import suppress
from inspect import signature
from math import ceil
from typing import Any, NoReturn

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations
from pymc.model.transform.optimization import freeze_dims_and_data

from pymc_vb.analysis.joining import append_run
from pymc_vb.analysis.natural_density import NaturalDensity
from pymc_vb.core.arguments import check_between, check_count
from pymc_vb.density.digest import are_digests_comparable, compute_model_digest
from pymc_vb.density.variables import get_logp_factors
from pymc_vb.diagnostics import convergence
from pymc_vb.diagnostics.draws import read_draws
from pymc_vb.diagnostics.sampler_stats import strip_step_prefix
from pymc_vb.steps.tahmc import TAHMC
from pymc_vb.storage.stored_run import DIMS, StoredRun, require_model, require_unaltered_run

_STEP_OPTIONS = set(signature(TAHMC.__init__).parameters)
_RESERVED_OPTIONS = (
    "step", "vars", "scouts", "warm_start", "initvals", "var_names", "trace", "nuts_sampler",
    "return_inferencedata", "discard_tuned_samples",
)  # fmt: skip
_DRAW_MARGIN = 1.2  # factor on the estimated draws for an ESS, so that one round usually suffices
_MAX_GROWTH = 10  # multiple of the run's length in one round; a short run's ESS is unreliable
_MIN_ROUND_DRAWS = 100  # amortises the warm-up of a round
_VERIFIED_DRAW_COUNT = 9  # draws at which the model's log density is compared with `lp`
_RELATIVE_TOLERANCE = 1e-6  # of `lp`, for rounding in the transform of a stored draw
_ABSOLUTE_TOLERANCE = 1e-3  # nats of `lp`, for rounding in the transform of a stored draw


def extend(
    idata: Any,
    draws: int | None = None,
    ess: float | None = None,
    *,
    max_draws: int = 20_000,
    model: pm.Model | None = None,
    random_seed: Any = None,
    **options: Any,
) -> xr.DataTree:
    """Return the TAHMC run `idata` with additional draws, without a new mode search.

    The modes and their metrics are fitted to `idata`, and tuned again in a short warm-up. The
    modes keep their labels, and the stats keep the results of the first search.

    Parameters
    ----------
    idata : DataTree
        A run with all the model's free variables and its ``sample_stats``, in memory or from disk.
        It is not changed.
    draws : int, optional
        The number of draws to add to each chain. By default, without `ess`, the length is doubled.
    ess : float, optional
        Add draws until every parameter has this bulk ESS over the whole run.
    max_draws : int, default 20,000
        The maximum draws per chain to add for `ess`. A warning is issued if `ess` is not reached.
    model : Model, optional
        By default the model in context. It must have the data that the run was fitted to.
    random_seed : int or Generator, optional
    **options
        For :class:`TAHMC`, such as ``target_accept``, which a run does not record; or for
        ``pm.sample``, such as ``cores``, ``tune`` and ``progressbar``.

    Returns
    -------
    DataTree
        The old draws followed by the new draws. ``log_likelihood``, ``log_prior`` and
        ``posterior_predictive`` are extended too, if the run has them. Other groups are kept.
    """
    check_count("draws", draws)
    check_count("max_draws", max_draws)
    check_between("ess", ess, 0)
    if draws is not None and ess is not None:
        raise ValueError(
            "Give draws or ess, not both. To limit the draws for an ESS, set max_draws."
        )
    if reserved := [name for name in _RESERVED_OPTIONS if name in options]:
        raise TypeError(
            f"extend sets {reserved[0]} itself. To choose it, start a new run with "
            "pm.sample(step=vb.TAHMC(warm_start=idata))."
        )
    model, run = require_model(model, "extend"), StoredRun(idata)
    require_unaltered_run(idata, "Extending a run")
    if not run.has_modes:
        raise ValueError(
            "extend needs the sample_stats of one TAHMC step, which record the modes, and this run "
            "has none. To start a new run from its draws, use "
            "pm.sample(step=vb.TAHMC(warm_start=idata))."
        )
    n_chains, length = (run.posterior.sizes[dim] for dim in DIMS)
    if options.pop("chains", n_chains) != n_chains:
        raise ValueError(f"extend lengthens the run's {n_chains} chains. Leave chains out.")
    density = NaturalDensity(model, run.posterior, jacobian=True)
    _require_same_model(run, model)
    _require_same_density(run, density)

    rng = np.random.default_rng(random_seed)
    if ess is None:
        _append_draws(run, density, draws or length, rng, options)
        return run.to_tree()
    while (min_ess := _compute_min_ess(run.posterior)) < ess:
        current = run.posterior.sizes["draw"]
        if (remaining := length + max_draws - current) <= 0:
            warnings.warn(
                f"The least bulk ESS is {min_ess:,.0f}, short of {ess:,.0f}, after adding "
                f"max_draws={max_draws:,} to each chain. Raise max_draws, or see vb.diagnose.",
                stacklevel=2,
            )
            break
        growth = min(_DRAW_MARGIN * ess / max(min_ess, 1) - 1, _MAX_GROWTH)
        added_count = min(max(ceil(growth * current), _MIN_ROUND_DRAWS), remaining)
        _append_draws(run, density, added_count, rng, options)
    return run.to_tree()


def _require_same_density(run: StoredRun, density: NaturalDensity) -> None:
    """Raise if the log density that `run` recorded differs from that of `density`."""
    recorded = [
        stat for name, stat in run.stats.items() if strip_step_prefix(name) in ("lp", "model_logp")
    ]
    # In a compound step, the stat may be missing, all zeros or from an intermediate point.
    if len(recorded) != 1 or recorded[0].ndim != len(DIMS) or not recorded[0].any():
        return
    draws = np.linspace(0, recorded[0].sizes["draw"] - 1, _VERIFIED_DRAW_COUNT, dtype=int)
    index = {"chain": [0], "draw": draws}
    current = [density.compute_logp(row) for row in density.stack_rows(run.posterior.isel(index))]
    stored = recorded[0].isel(index).values.ravel()
    if not np.isclose(current, stored, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE).any():
        _raise_model_mismatch(
            f"a draw's log density was {stored[-1]:.6g}, and is now {current[-1]:.6g}"
        )


def _require_same_model(run: StoredRun, model: pm.Model) -> None:
    """Raise ValueError if `model` differs from `run` in `model_digest`, or else in its data."""
    stored = int(run.get_stat("model_digest")[0, -1])
    current = compute_model_digest(get_logp_factors(model))
    if are_digests_comparable(stored, current):
        if stored != current and stored != _compute_frozen_digest(model):
            _raise_model_mismatch("its model_digest differs")
        return
    model_data = {"constant_data": find_constants(model), "observed_data": find_observations(model)}
    for group, arrays in model_data.items():
        for name, variable in run.groups.get(group, {}).items():
            if name in arrays and not np.array_equal(
                np.ravel(variable), np.ravel(arrays[name]), equal_nan=True
            ):
                _raise_model_mismatch(f"{name!r} differs from its value in {group}")


def _compute_frozen_digest(model: pm.Model) -> int | None:
    """Return the digest of `model` with frozen dims and data, as pymc-marketing samples it."""
    with suppress(NotImplementedError):  # PyMC cannot copy a model that has initial values
        return compute_model_digest(get_logp_factors(freeze_dims_and_data(model)))
    return None


def _raise_model_mismatch(difference: str) -> NoReturn:
    raise ValueError(
        f"The run is not of this model with its present data: {difference}. Give the run's own "
        "model and data, or start a new run with pm.sample(step=vb.TAHMC(warm_start=idata))."
    )


def _compute_min_ess(posterior: xr.Dataset) -> float:
    """Return the minimum bulk ESS of the finite, non-constant parameters of `posterior`."""
    if posterior.sizes["draw"] < convergence.MIN_DRAWS:
        return 0.0
    draws = read_draws(posterior, DIMS, "posterior", None, None, None, min_draws=0)
    if draws.is_frozen:
        return 0.0
    ess_values = convergence.compute_icc(draws)["ess"].values
    return float(ess_values[draws.usable_rows].min(initial=np.inf))


def _append_draws(
    run: StoredRun,
    density: NaturalDensity,
    draws: int,
    rng: np.random.Generator,
    options: dict[str, Any],
) -> None:
    """Sample `draws` further draws in each chain, and append them to `run`."""
    model = density.model
    run.store_shared_labels()
    run.keep_variables(v.name for v in model.free_RVs + model.deterministics)
    step_options = {name: value for name, value in options.items() if name in _STEP_OPTIONS}
    sample_options = {name: value for name, value in options.items() if name not in _STEP_OPTIONS}
    step = TAHMC(warm_start=run.to_tree(), scouts=0, model=model, **step_options)
    last_rows = density.stack_rows(run.posterior.isel(draw=[-1]))
    starts = [
        {name: np.asarray(row[index], model[name].dtype) for name, index in density.columns.items()}
        for row in last_rows
    ]
    # The draw count is part of the seed, so that a reused seed gives a new random stream.
    rng = np.random.default_rng([int(rng.integers(2**62)), run.posterior.sizes["draw"]])
    continuation = pm.sample(
        draws, step=step, chains=len(starts), initvals=starts, var_names=list(run.posterior),
        model=model, random_seed=rng, **{"compute_convergence_checks": False} | sample_options,
    )  # fmt: skip
    if continuation["posterior"].sizes["chain"] < len(starts):
        raise KeyboardInterrupt("Sampling stopped before every chain had draws to add.")
    append_run(run, StoredRun(continuation), model, rng)
