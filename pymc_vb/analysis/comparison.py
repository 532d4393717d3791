"""Comparison of models of the same data by their evidence."""

import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.backends.arviz import find_observations
from scipy import special

from pymc_vb.analysis.evidence import log_evidence
from pymc_vb.analysis.normalisation import check_priors_proper
from pymc_vb.core.arguments import check_between
from pymc_vb.density.unconstrain import require_free_variables
from pymc_vb.storage.stored_run import require_unaltered_run
from pymc_vb.storage.warm_start import convert_to_tree

_RELATIVE_TOLERANCE = 1e-6  # rounding error of a value stored in single precision


def compare_evidence(
    fits: Mapping[Any, tuple[Any, pm.Model]], *, target_se: float = 0.02, random_seed: Any = 0
) -> pd.DataFrame:
    """Rank models of the same data by :func:`log_evidence`, as ``az.compare`` does by LOO.

    Parameters
    ----------
    fits : dict of {name: (idata, model)}
        Two or more runs, from any sampler, each with its model. The models must observe the same
        values, under any names and in any order. Data inside a ``Potential`` cannot be checked.
    target_se, random_seed
        As for :func:`log_evidence`.

    Returns
    -------
    DataFrame
        A row per model by descending evidence: ``rank`` from 0, ``log_evidence``, its Monte Carlo
        error ``se``, ``log_bayes_factor`` against rank 0, and ``probability`` if all models were
        equally probable a priori.
    """
    check_between("target_se", target_se, 0)
    if not isinstance(fits, Mapping):
        raise TypeError(
            f"fits must be a dict of {{name: (idata, model)}}, not {type(fits).__name__}."
        )
    if len(fits) < 2:
        raise ValueError("A comparison needs two models or more. For one, use vb.log_evidence.")
    observed = {}
    for name, fit in fits.items():
        with _prefix_errors(name):
            observed[name] = _get_observed_values(fit)
    _check_same_data(observed)

    rows = []
    for name, (idata, model) in fits.items():
        with _prefix_errors(name):
            result = log_evidence(idata, model=model, target_se=target_se, random_seed=random_seed)
        rows.append({column: result[column].item() for column in ("log_evidence", "se")})
    table = pd.DataFrame(rows, pd.Index(list(fits), tupleize_cols=False))
    table = table.sort_values("log_evidence", ascending=False, kind="stable")
    table.insert(0, "rank", np.arange(len(table)))
    table["log_bayes_factor"] = table["log_evidence"] - table["log_evidence"].max()
    table["probability"] = special.softmax(table["log_evidence"].to_numpy())
    return table


@contextmanager
def _prefix_errors(name: Hashable) -> Iterator[None]:
    """Add the model's `name` to the message of a `TypeError` or `ValueError`."""
    try:
        yield None
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"Model {name!r}: {error}") from error


def _get_observed_values(fit: Any) -> np.ndarray | None:
    """Validate `fit`, and return its observed values, or None if all are inside potentials."""
    if not (isinstance(fit, tuple | list) and len(fit) == 2 and isinstance(fit[1], pm.Model)):
        raise TypeError(
            "Give the pair (idata, model), since the evidence evaluates the model again."
        )
    run, model = convert_to_tree(fit[0]), fit[1]
    require_unaltered_run(run, "The evidence")
    require_free_variables(model, run["posterior"].to_dataset())
    check_priors_proper(model)
    observations = find_observations(model)
    stored = run["observed_data"].to_dataset() if "observed_data" in run.children else {}
    for name, values in observations.items():
        if name in stored and not _are_equal(_pool_values([values]), _pool_values([stored[name]])):
            raise ValueError(
                f"The run was fitted to other values of {name!r} than the model now has. Restore "
                "the model's data, or pair each run with its own model."
            )
    return None if model.potentials and not observations else _pool_values(observations.values())


def _check_same_data(observed: Mapping[Hashable, np.ndarray | None]) -> None:
    known = [(name, values) for name, values in observed.items() if values is not None]
    for name, values in known[1:]:
        first, expected = known[0]
        if not _are_equal(values, expected):
            raise ValueError(
                f"Models {first!r} and {name!r} observe different data ({expected.size:,} and "
                f"{values.size:,} values), so their evidences cannot be compared. Fit both to the "
                "same values, on the same scale."
            )
    if unknown := [name for name, values in observed.items() if values is None]:
        warnings.warn(
            f"The data of {unknown} are inside a Potential, so there is no check that all the "
            "models are of the same data. Each Potential must keep its normalising constant.",
            stacklevel=3,
        )


def _pool_values(arrays: Iterable[Any]) -> np.ndarray:
    """Return the non-missing values of `arrays`, sorted, since the evidence ignores the layout."""
    values = np.concatenate([np.empty(0), *(np.asarray(a, float).ravel() for a in arrays)])
    return np.sort(values[~np.isnan(values)])


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether `first` and `second` are equal to single precision."""
    return first.shape == second.shape and np.allclose(first, second, _RELATIVE_TOLERANCE, atol=0)
