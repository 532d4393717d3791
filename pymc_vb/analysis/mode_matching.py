"""Matching new draws to the mode labels of an earlier run of the same model."""

import numpy as np
import pymc as pm
import xarray as xr

from pymc_vb.core.compiled import Indices, Matrix
from pymc_vb.density.variables import find_circular_variables
from pymc_vb.storage.stored_run import DIMS

_MAX_FEATURE_COUNT = 32  # noise from additional features would reduce the classification accuracy
_CALIBRATION_ITERATIONS = 30  # fixed-point updates of the log odds
_PRIOR_DRAW_COUNT = 5  # weight of the pooled variance in the variance of each mode
_MIN_VARIANCE_FRACTION = 1e-12  # of a feature's total variance, if it is constant within modes


def compute_features(model: pm.Model, posterior: xr.Dataset, relabelled: bool) -> Matrix:
    """Return a row for each draw of `posterior`, of features with low variance within a mode.

    Each angle is encoded as its cosine and sine. If mixture components are `relabelled` at random,
    each variable's entries are sorted, and discrete variables, which may be labels, are omitted.
    """
    circular_values = find_circular_variables(model, model.value_vars)
    circular = {model.values_to_rvs[value].name for value in circular_values}
    parts = []
    for rv in model.free_RVs:
        values = posterior[rv.name].transpose(*DIMS, ...).values
        values = values.reshape(values.shape[0] * values.shape[1], -1)
        if relabelled and values.dtype.kind != "f":
            continue
        for part in (np.cos(values), np.sin(values)) if rv.name in circular else (values,):
            parts.append(np.sort(part) if relabelled else part)
    return np.concatenate(parts, axis=1, dtype=float)


def match_to_old_labels(
    old: Matrix, old_labels: Indices, new: Matrix, new_labels: Indices
) -> Indices:
    """Return the old mode label for each row of `new`, whose own labels are `new_labels`.

    Each new mode takes the majority predicted label of its draws. An old label that is never a
    majority belongs to a merged mode, and is kept for the draws that are predicted to have it.
    """
    predicted = _classify_rows(old, old_labels, new)
    voted = np.empty_like(predicted)
    for label in np.unique(new_labels):
        voted[new_labels == label] = np.bincount(predicted[new_labels == label]).argmax()
    return np.where(np.isin(predicted, voted), voted, predicted)


def _classify_rows(old: Matrix, labels: Indices, new: Matrix) -> Indices:
    """Return the most probable label of each row of `new`, by Gaussian naive Bayes."""
    unique_labels, sizes = np.unique(labels, return_counts=True)
    total_variance = old.var(0) + np.finfo(float).tiny
    moments = [(rows.mean(0), rows.var(0)) for rows in (old[labels == k] for k in unique_labels)]
    mean, variance = map(np.array, zip(*moments, strict=True))
    pooled = np.maximum(sizes @ variance / sizes.sum(), _MIN_VARIANCE_FRACTION * total_variance)
    weight = (sizes / (sizes + _PRIOR_DRAW_COUNT))[:, None]
    variance = np.where(variance > 0, variance, pooled / sizes[:, None])
    variance = variance**weight * pooled ** (1 - weight)

    # A feature is informative if a mode differs from the largest mode in its mean or scale.
    largest = sizes.argmax()
    separation = (mean - mean[largest]) ** 2 / (variance + variance[largest])
    separation = weight * (separation + np.abs(np.log(variance / variance[largest])))
    ranks = np.argsort(np.argsort(-np.delete(separation, largest, axis=0))).min(0)
    selected = np.argsort(ranks)[: max(_MAX_FEATURE_COUNT, len(unique_labels))]

    def compute_log_likelihoods(rows: Matrix) -> Matrix:
        pairs = zip(mean[:, selected], variance[:, selected], strict=True)
        deviances = [((rows[:, selected] - m) ** 2 / v + np.log(v)).sum(1) for m, v in pairs]
        return -np.array(deviances).T / 2

    # Where modes overlap, shift the decision boundaries to reproduce the old mode weights.
    old_scores, log_odds = compute_log_likelihoods(old), np.log(sizes)
    for _ in range(_CALIBRATION_ITERATIONS):
        counts = np.bincount((old_scores + log_odds).argmax(1), minlength=len(sizes))
        log_odds += np.log((sizes + 1) / (counts + 1))
    return unique_labels[(compute_log_likelihoods(new) + log_odds).argmax(1)]
