"""Evidence in the draws that a chain is not variance bounding."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammainc, ndtri

from pymc_vb.diagnostics import gap
from pymc_vb.diagnostics.draws import Draws, format_labels
from pymc_vb.diagnostics.ranks import compute_doubled_ranks, normalise_ranks
from pymc_vb.diagnostics.ritz import fit_slowest_functions, make_features
from pymc_vb.diagnostics.screening import FROZEN, NON_FINITE

TAIL_FRACTIONS = (0.1, 0.03, 0.01)  # probability of each tail that is tested
MIN_TAIL_RATIO = 0.5  # of the tail's Dirichlet quotient to the bulk's
#: Upper bound on the bulk's quotient in `MIN_TAIL_RATIO`. NUTS draws are nearly independent
#: in the bulk, and have quotients near 0.3 in an exponential tail.
MAX_BULK_QUOTIENT = 0.4
FALSE_POSITIVE_RATE = 0.02  # of the slow tail test, over all parameters
MIN_HOLD_RATIO = 4  # of the longest run of rejections to its expected length
MIN_HOLD_LENGTH = 10  # draws, below which a run of rejections is not reported


class Sign(NamedTuple):
    """One item of evidence against variance bounding, with its user-facing messages."""

    name: str
    parameter: str
    reason: str
    remedy: str


def detect_unusable_draws(draws: Draws) -> Sign | None:
    """Return a sign if a parameter of `draws` is non-finite or frozen, or if all are constant."""
    if NON_FINITE in draws.status:
        labels = draws.labels[draws.status == NON_FINITE]
        return Sign(
            "non_finite",
            labels[0],
            f"There is NaN or inf in {format_labels(labels)}.",
            "Check for overflow or an invalid operation in the model, and for interrupted chains.",
        )
    if draws.is_frozen:
        labels = draws.labels[draws.status == FROZEN] if FROZEN in draws.status else draws.labels
        return Sign(
            "frozen",
            labels[0],
            f"At least one chain never moves in {format_labels(labels)}.",
            "Check that a step method updates it, then use smaller steps or another start.",
        )
    return None


def detect_slow_tail(draws: Draws) -> Sign | None:
    """Return a sign if a tail's Dirichlet quotient is under `MIN_TAIL_RATIO` of the bulk's.

    The gap is at most the Dirichlet quotient of any function, so quotients that decrease along
    a tail suggest a gap of zero.
    """
    usable = draws.usable_rows
    p_values = np.ones((len(draws.values), 2, len(TAIL_FRACTIONS)))
    ratios = p_values.copy()
    for rows, values in draws.iterate_blocks(usable):
        z = normalise_ranks(values)
        bulk = _compute_dirichlet_quotient(z)
        min_quotient = MIN_TAIL_RATIO * np.minimum(bulk, MAX_BULK_QUOTIENT)
        for side, level in np.ndindex(p_values.shape[1:]):
            ramp = np.maximum((2 * side - 1) * z + ndtri(TAIL_FRACTIONS[level]), 0)
            tail = _compute_dirichlet_quotient(ramp)
            # At the minimum acceptable quotient, the tail's draws would form `visits` excursions.
            visits = np.count_nonzero(ramp, axis=(1, 2)) * min_quotient
            ratios[rows, side, level] = tail / bulk
            p_values[rows, side, level] = gammainc(visits, visits * tail / min_quotient)
    row, side, level = worst = np.unravel_index(np.argmin(np.fmin(p_values, 1)), p_values.shape)
    if not p_values[worst] < FALSE_POSITIVE_RATE / max(p_values[usable].size, 1):
        return None
    return Sign(
        "slow_tail",
        draws.labels[row],
        f"In the {('lower', 'upper')[side]} {TAIL_FRACTIONS[level]:.0%} of {draws.labels[row]} the "
        f"chain mixes at {ratios[worst]:.2g} times its rate in the bulk.",
        "Reparameterise so that the tail is lighter, or propose from tails at least as heavy as "
        "the posterior's.",
    )


def detect_long_hold(draws: Draws) -> Sign | None:
    """Return a sign if a run of rejections in `draws` exceeds `MIN_HOLD_RATIO` × its expectation.

    A chain whose holding probability tends to 1 somewhere is not variance bounding.
    """
    longest, expected = np.zeros(len(draws.values), int), np.ones(len(draws.values))
    for rows, values in draws.iterate_blocks(draws.usable_rows):
        moved = np.ones(values.shape, bool)
        moved[..., 1:] = values[..., 1:] != values[..., :-1]
        size, move_counts = values[0].size, moved.sum(axis=(1, 2))
        starts = np.flatnonzero(moved)
        lengths, hold_rows = np.diff(starts, append=moved.size), starts // size
        # A value that recurs is discrete, so consecutive repeats of it need not be rejections.
        codes = 2 * size * hold_rows + compute_doubled_ranks(values).ravel()[starts]
        is_unique = np.bincount(codes)[codes] == 1
        continuous = np.bincount(hold_rows, is_unique) > move_counts / 2
        first = np.cumsum(move_counts) - move_counts
        longest[rows] = continuous * np.maximum.reduceat(lengths * is_unique, first)
        with np.errstate(divide="ignore"):
            expected[rows] = 1 - np.log(move_counts) / np.log1p(-move_counts / size)
    row = np.argmax(longest / expected * (longest >= MIN_HOLD_LENGTH))
    if longest[row] < max(MIN_HOLD_LENGTH, MIN_HOLD_RATIO * expected[row]):
        return None
    return Sign(
        "long_hold",
        draws.labels[row],
        f"A chain held one value of {draws.labels[row]} for {longest[row]:,} draws, where its "
        f"rejection rate explains about {expected[row]:.0f}.",
        "Mix a random walk into the proposal. With a gradient sampler, truncate the drift, take "
        "smaller steps or reparameterise.",
    )


def detect_shrinking_gap(draws: Draws) -> Sign | None:
    """Return a sign if the gap of `draws` is significantly under half its quarters' median gap."""
    length = draws.values.shape[2] // 4
    if length < gap.MIN_DRAWS or not len(draws.usable_rows):
        return None
    full_run = _estimate_slowest_decay(draws)
    quarters = (draws.slice_draws(k * length, (k + 1) * length) for k in range(4))
    gaps = [
        _estimate_slowest_decay(quarter).gap if len(quarter.usable_rows) else 0
        for quarter in quarters
    ]
    if full_run.upper >= np.median(gaps) / 2:
        return None
    return Sign(
        "shrinking_gap",
        "",
        f"The gap falls from {np.median(gaps):.2g} in a quarter of the run to {full_run.gap:.2g} "
        "in all of it.",
        "Sample for longer. If it keeps decreasing, check for heavy tails or separated modes.",
    )


def _compute_dirichlet_quotient(series: np.ndarray) -> np.ndarray:
    """Return one minus the lag-1 autocorrelation, or NaN for a constant `series`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return (np.diff(series) ** 2).mean(axis=(1, 2)) / (2 * series.var(axis=(1, 2)))


def _estimate_slowest_decay(draws: Draws) -> gap.Decay:
    return gap.estimate_decay(fit_slowest_functions(make_features(draws), 1, joint=False)[0])
