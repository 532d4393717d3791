"""Matching the mode labels of different chains."""

from collections.abc import Sequence

import numpy as np

from pymc_vb.core.compiled import Indices, Matrix, Vector

_MAX_DISTANCE = 1.5  # standard deviations between the means of one mode, in every coordinate
_MEAN_ERROR = 4.0  # standard errors of the smaller group's mean, added to `_MAX_DISTANCE`
_SD_ERROR = 8.0  # over the larger group's size, added to `_MAX_DISTANCE` for the error of its sd
_RELATIVE_TOLERANCE = 1e-9  # of a mean, for coordinates that are constant up to rounding


def match_labels(values: Matrix, chains: Indices, labels: Indices, shared: int = 0) -> Indices:
    """Return a run-wide label for each row of `values`, from the per-chain `labels`.

    Labels below `shared` are kept. Other labels are matched by location and numbered from `shared`,
    in descending order of draw count.
    """
    is_local, matched = labels >= shared, labels.copy()
    if is_local.any():
        pairs = np.column_stack([chains, labels])[is_local]
        keys, group = np.unique(pairs, axis=0, return_inverse=True)
        rows = values[is_local]
        groups = [rows[group == g] for g in range(len(keys))]
        clusters = match_by_location(groups, keys[:, 0].tolist())
        clusters.sort(key=lambda cluster: -sum(len(groups[g]) for g in cluster))
        group_labels = np.empty(len(keys), dtype=np.int64)
        for label, cluster in enumerate(clusters, start=shared):
            group_labels[cluster] = label
        matched[is_local] = group_labels[group]
    return matched


def match_by_location(groups: Sequence[Matrix], sources: Sequence[int]) -> list[list[int]]:
    """Cluster `groups` of draws by mode, and return the group indices of each cluster.

    In descending order of size, each group joins the nearest cluster within `max_distance` in every
    coordinate, or starts a new cluster. Groups with equal `sources` (chains) are never merged.
    """
    clusters: list[list[int]] = []
    references: list[tuple[Vector, Vector, int]] = []
    for index in sorted(range(len(groups)), key=lambda i: -len(groups[i])):
        draws = groups[index]
        mean, sd = draws.mean(0), draws.std(0)
        distances = np.full(len(clusters), np.inf)
        for k, (centre, reference_sd, size) in enumerate(references):
            if all(sources[member] != sources[index] for member in clusters[k]):
                scale = np.maximum(sd, reference_sd) + _RELATIVE_TOLERANCE * np.abs(mean)
                scale += np.finfo(float).tiny
                max_distance = _MAX_DISTANCE + _MEAN_ERROR / np.sqrt(len(draws)) + _SD_ERROR / size
                distances[k] = (np.abs(mean - centre) / scale).max() / max_distance
        if distances.min(initial=np.inf) < 1:
            clusters[int(distances.argmin())].append(index)
        else:
            clusters.append([index])
            references.append((mean, sd, len(draws)))
    return clusters
