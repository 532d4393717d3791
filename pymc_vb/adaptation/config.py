"""Fitting the parts of a `SamplerConfig` to positions in the model's coordinates."""

import numpy as np

from pymc_vb.adaptation.archive import build_archive
from pymc_vb.adaptation.context import WarmupContext, build_all_kernels
from pymc_vb.adaptation.proposals import fit_bin_edges
from pymc_vb.adaptation.sorting import fit_sorting, has_label_barrier
from pymc_vb.core.compiled import Cube, Indices, Matrix
from pymc_vb.core.config import SamplerConfig
from pymc_vb.core.transform import FitStage, TransformProblem
from pymc_vb.kernels.coloured_sweep import ColouredSweepKernel
from pymc_vb.kernels.count_gradient import CountGradientKernel
from pymc_vb.transforms import TRANSFORMS

_STRIDE = 1.5  # marginal standard deviations; the optimum is 2.4 conditional ones
_MAX_ENTRY_COUNT = 2_000_000  # in the positions that a transform is fitted to
_EXACT_FIT_ROW_COUNT = 200  # enough to recognise an exact transform
_SCAN_COUNT = 3  # draws at which the swept coordinates' conditional densities are scanned


def convert_positions(context: WarmupContext, config: SamplerConfig, positions: Matrix) -> Matrix:
    """Set `config` on `context.state`, and return the model `positions` in its coordinates."""
    context.state.set_config(config)
    context.state.angle_centres[:] = np.nan
    return np.array([context.state.from_model(position) for position in positions])


def create_problem(
    context: WarmupContext, config: SamplerConfig, positions: Matrix
) -> TransformProblem:
    """Return a `TransformProblem` of the model `positions`, in the coordinates of `config`."""
    thinned = positions[:: 1 + positions.size // _MAX_ENTRY_COUNT]
    converted = convert_positions(context, config, thinned)
    return TransformProblem(
        context.target, context.prior, context.rng, converted, context.evaluate_density
    )


def fit_transforms(
    context: WarmupContext,
    config: SamplerConfig,
    positions: Matrix,
    stage: FitStage,
    draw_cost: float = 0.0,
    labels: Indices | None = None,
) -> SamplerConfig:
    """Return `config` with the transforms of `stage` fitted to the model `positions`."""
    # Other steps would change the density that was fitted, and sorting would permute its indices.
    is_blocked = context.is_conditioned or config.sorting or not context.dimension
    if is_blocked or (stage == FitStage.AFTER_PILOT and context.fixed_metric):
        return config
    fitted = {type(transform): transform for transform in config.transforms}
    for index, kind in reversed(list(enumerate(TRANSFORMS))):
        if kind.stage == stage:
            outer = tuple(fitted[later] for later in TRANSFORMS[index + 1 :] if later in fitted)
            problem = create_problem(context, config._replace(transforms=outer), positions)
            problem.draw_cost = draw_cost
            if labels is not None:
                problem.labels = labels[:: 1 + positions.size // _MAX_ENTRY_COUNT]
            problem.other_transforms = [each for each in fitted.values() if type(each) is not kind]
            if transform := kind.fit_transform(problem):
                fitted[kind] = transform
    return config._replace(transforms=tuple(fitted[kind] for kind in TRANSFORMS if kind in fitted))


def has_exact_transform(context: WarmupContext, points: Cube) -> bool:
    """Return whether `points`, stacked model positions and gradients, fit an exact transform."""
    if context.is_conditioned or context.structure.relabelling:
        return False
    positions, gradients = points[:, -_EXACT_FIT_ROW_COUNT:]
    problem = TransformProblem(
        context.target, context.prior, context.rng, positions, context.evaluate_density
    )
    problem.gradients = gradients
    fits = (kind.fit_transform(problem) for kind in TRANSFORMS if kind.stage == FitStage.WITH_PILOT)
    return any(transform and transform.is_exact for transform in fits)


def add_sorting(context: WarmupContext, config: SamplerConfig, positions: Matrix) -> SamplerConfig:
    """Return `config` with a sorting, if the model `positions` show a barrier between labels."""
    relabelling = context.structure.relabelling
    if context.is_conditioned or config.sorting or not relabelling:
        return config
    convert_positions(context, context.initial_config, positions[:0])
    if not has_label_barrier(context, relabelling, positions):
        return config
    return config._replace(sorting=fit_sorting(relabelling, positions, context.rng))


def fit_proposals(
    context: WarmupContext, config: SamplerConfig, positions: Matrix
) -> SamplerConfig:
    """Return `config` with the swept coordinates' proposals fitted to the model `positions`."""
    if len(positions) > _SCAN_COUNT:
        sd = positions[:, context.dimension :].std(0)
        for kernel in (each for each in config.kernels if isinstance(each, CountGradientKernel)):
            # Use stride 1 for these counts: `kernel` makes the larger moves, except at bounds.
            sd[kernel.indices[context.dimension :] - context.dimension] = 0
        config = config._replace(strides=np.maximum(_STRIDE * sd, 1))
    structure = context.structure
    if not (structure.n_real and structure.sweep_plan):
        return config
    if (archive := build_archive(context, positions[-1])) is not None:
        sweep = ColouredSweepKernel(structure.sweep_plan, structure, archive)
        kernels = (sweep if type(each) is type(sweep) else each for each in config.kernels)
        config = config._replace(kernels=tuple(kernels))
    rows = np.unique(np.linspace(0, len(positions) - 1, _SCAN_COUNT).astype(int))
    return config._replace(bin_edges=fit_bin_edges(context, positions[rows]))


def fit_kernels(context: WarmupContext, config: SamplerConfig, positions: Matrix) -> SamplerConfig:
    """Return `config` with its kernels built from the model `positions`."""
    samples = convert_positions(context, config, positions)
    return config._replace(kernels=build_all_kernels(context.structure, samples, config.kernels))
