"""The stages of the search, on skewed high-dimensional modes with widely varying scales."""

from dataclasses import replace
from itertools import islice

import numba
import numpy as np
import pytest

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.adaptation.hamiltonian import FULL_WINDOWS, HamiltonianKernel
from pymc_vb.adaptation.settings import Settings
from pymc_vb.core.metric import Metric
from pymc_vb.core.progress import run_to_completion
from pymc_vb.core.state import TARGET_ROW
from pymc_vb.core.structure import ModelStructure
from pymc_vb.core.target import LOGP_SIGNATURE, Prior, Target
from pymc_vb.parallel.tasks import SerialExecutor, TaskRunner
from pymc_vb.search.alignment import align_components
from pymc_vb.search.fitting import characterise_mode, extend_fit, sample_mode
from pymc_vb.search.labels import label_modes
from pymc_vb.search.local_search import LocalSearch
from pymc_vb.search.masses import estimate_log_mass
from pymc_vb.search.mode_set import ModeSet
from pymc_vb.search.search import ModeSearch

DIMENSION, SEPARATION = 300, 60.0
SCALES = np.geomspace(1e-2, 1e2, DIMENSION)


@numba.njit(LOGP_SIGNATURE, cache=True)
def compute_gumbel_logp(position, gradient, memory):
    """Return the logp of scaled Gumbels, and of a shifted copy with the log mass in `memory`."""
    is_upper = position[-1] > SEPARATION / 2 * SCALES[-1]
    z = position / SCALES
    z[-1] -= SEPARATION * is_upper
    gradient[:] = (np.exp(-z) - 1) / SCALES
    return memory.view(np.float64)[0] * is_upper - (z + np.exp(-z) + np.log(SCALES)).sum()


@numba.njit(LOGP_SIGNATURE, cache=True)
def compute_noisy_logp(position, gradient, memory):
    """Return a normal logp plus the rounding error of two large terms that cancel."""
    x, huge = position[0], np.exp(position[0])
    gradient[0] = -x
    return -(x**2) / 2 + (np.sqrt(huge) ** 2 - huge)


@numba.njit(LOGP_SIGNATURE, cache=True)
def compute_laplace_logp(position, gradient, memory):
    """Return the logp of standard Laplace variables, whose kinks add energy to an integrator."""
    gradient[:] = -np.sign(position)
    return -np.abs(position).sum()


def make_context(function, d, seed, memory=0.0):
    target = Target(function, np.array([memory]).view(np.uint8), ModelStructure(d), True, 1e3)
    rng = np.random.default_rng(seed)
    prior = Prior(np.zeros(d), rng.normal(size=(64, d)), np.zeros((0, 2)), None)
    return WarmupContext(target, Settings(), prior, rng)


def draw_position(context, is_upper):
    position = context.rng.gumbel(size=DIMENSION) * SCALES
    position[-1] += SEPARATION * SCALES[-1] * is_upper
    return position


def fit_mode(context, is_upper):
    start = draw_position(context, is_upper)
    adaptee = HamiltonianKernel(
        context, TARGET_ROW, context.create_component(start, Metric(SCALES))
    )
    mode = run_to_completion(sample_mode(adaptee, start, FULL_WINDOWS))
    characterise_mode(context, mode)
    return mode


def test_langevin_run_adapts_scales_over_orders_of_magnitude():
    context = make_context(compute_gumbel_logp, DIMENSION, 0)
    component = context.create_component(np.zeros(DIMENSION), Metric(np.ones(DIMENSION)))
    search = LocalSearch(context, component)
    search.set_position(20 * SCALES)
    z = np.array([position for position, _ in islice(search.iterate_langevin(), 40, 60)]) / SCALES
    assert np.abs(z.mean(0) - np.euler_gamma).max() < 3
    assert z.std() == pytest.approx(np.pi / 6**0.5, rel=0.25)  # the dynamics are approximate


@pytest.mark.parametrize("dimension", [30, 300])
def test_langevin_run_gives_no_false_force_on_a_shared_scale(dimension):
    """The gradient in the log scale is Σ|x| − n. Without the thermostat its mean is 0.2 n."""
    context = make_context(compute_laplace_logp, dimension, 0)
    start = context.rng.laplace(size=dimension)
    search = LocalSearch(context, context.create_component(start, Metric(np.ones(dimension))))
    search.set_position(start)
    logps = [logp for _, logp in islice(search.iterate_langevin(), 20, 1020)]
    assert -np.mean(logps) / dimension == pytest.approx(1, abs=0.05)


def test_a_mode_contains_its_own_draws_and_no_others():
    context = make_context(compute_gumbel_logp, DIMENSION, 1)
    known = ModeSet(context)
    known.add_mode(fit_mode(context, False))
    for is_upper in (False, True):
        points = [draw_position(context, is_upper) for _ in range(100)]
        assigned_count = sum(
            known.assign_point(context, x, context.state.set_position(0, x)) == 0 for x in points
        )
        assert assigned_count == 0 if is_upper else assigned_count > 80


def test_annealing_tightens_the_bounds_on_a_mass():
    context = make_context(compute_gumbel_logp, DIMENSION, 1, memory=-5.0)
    mode = fit_mode(context, True)
    initial_width, bounds = np.ptp(mode.bounds), []
    for _ in range(10):
        estimate_log_mass(context, mode, annealing_steps=100)
        bounds.append(mode.bounds)
    assert all(lower < -5 < upper for lower, upper in bounds)
    assert np.mean(np.ptp(bounds, axis=1)) < initial_width / 2


def test_alignment_estimates_mass_ratio_despite_low_overlap():
    context = make_context(compute_gumbel_logp, DIMENSION, 2, memory=-1.5)
    lower, upper = fit_mode(context, False), fit_mode(context, True)
    _, log_ratio, overlap = run_to_completion(align_components(context, upper, lower))
    assert max(lower.overlap, upper.overlap) < 0.01 and overlap > 0.8
    assert log_ratio == pytest.approx(-1.5, abs=0.1)


@pytest.mark.parametrize(
    ("log_mass", "expected"), [(0.5, [1, 0]), (-4, [0, 1]), (-40, [0]), (40, [1])]
)
def test_only_negligible_modes_are_discarded(log_mass, expected):
    context = make_context(compute_gumbel_logp, DIMENSION, 2, memory=float(log_mass))
    modes = [fit_mode(context, is_upper) for is_upper in (False, True)]
    search = ModeSearch(context, TaskRunner(context, SerialExecutor(), 0), 0)
    search.add_known_modes(modes)
    assert run_to_completion(search.find_modes()).modes == [modes[k] for k in expected]


@pytest.mark.full
def test_extended_fit_merges_only_the_unconverged_chain():
    context = make_context(compute_gumbel_logp, DIMENSION, 2)
    known, start = ModeSet(context), draw_position(context, False)
    start[0] += 12 * SCALES[0]
    narrow = context.create_component(start, Metric(SCALES * np.r_[0.02, np.ones(DIMENSION - 1)]))
    adaptee = HamiltonianKernel(context, TARGET_ROW, narrow)
    unconverged = run_to_completion(sample_mode(adaptee, start, [30]))
    characterise_mode(context, unconverged)
    for mode in fit_mode(context, False), fit_mode(context, True), unconverged:
        known.add_mode(mode)
    targets = [run_to_completion(extend_fit(context, known, k)).merged_into for k in range(3)]
    assert targets == [None, None, 0]


def test_overdispersed_fit_does_not_make_another_mode_negligible():
    context = make_context(compute_gumbel_logp, DIMENSION, 2, memory=-20.0)
    known, wide = ModeSet(context), fit_mode(context, True)
    wide = replace(wide, component=replace(wide.component, metric=Metric(30 * SCALES)))
    characterise_mode(context, wide)
    for mode in fit_mode(context, False), wide:
        known.add_mode(mode)
    assert wide.bounds[0] < -20 and 0 in known.list_relevant_modes()


def test_rounding_noise_is_detected():
    context = make_context(compute_noisy_logp, 1, 0)
    search = LocalSearch(context, context.create_component(np.zeros(1)))

    def is_noisy(x):
        return search.set_position(np.array([x])) and search.is_rounding_noise()

    assert not any(map(is_noisy, np.linspace(-5, 20, 50)))
    # Maximisation ends at a point with a positive rounding error.
    grid = np.linspace(45, 50, 200)
    raised = [x for x in grid if search.set_position(np.array([x])) and search.logp > 0]
    assert len(raised) > 10 and np.mean([is_noisy(x) for x in raised]) > 0.5


def test_low_mass_component_does_not_merge_two_modes():
    exits = np.array([[0, 0, 0], [0, 0, 0], [0.2, 0.3, 0]])
    assert label_modes(np.array([0.4, 0.599, 0.001]), exits).tolist() == [1, 0, 0]
    assert label_modes(np.array([0.3, 0.4, 0.3]), exits).tolist() == [0, 0, 0]
