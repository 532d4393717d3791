"""The compiled functions of a model with fixed shapes, and the memory that holds its data."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_vb.core.compiled import Vector
from pymc_vb.core.structure import ModelStructure
from pymc_vb.core.target import LOGP_SIGNATURE, Target
from pymc_vb.density.branches import add_switches
from pymc_vb.density.graph import DensityWriter
from pymc_vb.density.latent_blocks.block import IntegratedBlock
from pymc_vb.density.layout import Layout, Point
from pymc_vb.density.structure import TermStructure

type Shapes = dict[str, tuple[int, ...]]


def is_input(value: Any) -> bool:
    """Return whether `value` is a run-time input. Lengths and sparse matrices are constants."""
    return isinstance(value, np.ndarray) and not (value.ndim == 0 and value.dtype.kind in "iu")


class CompiledFunctions:
    """The sum of `factors` as a function of a position, for any data of the same shapes.

    A `structure` adds switches to its mixtures and, if `with_terms`, a function for its terms.
    The counts in `relaxed` get a relaxed density, if that has a gradient. `latent_blocks` have
    been integrated out of `factors`.
    See `DensityWriter.write_density` for `absorbing_zeros`. If `rewrite` is false, none of this
    package's graph rewrites is applied, and there are no switches.
    """

    def __init__(
        self,
        model: pm.Model,
        factors: Mapping[Variable, Variable],
        layout: Layout,
        shapes: Shapes,
        data: Mapping[Variable, Any],
        *,
        structure: TermStructure | None,
        with_terms: bool,
        relaxed: Sequence[Variable],
        latent_blocks: Sequence[IntegratedBlock],
        gradient: bool,
        absorbing_zeros: bool,
        rewrite: bool,
    ) -> None:
        logp = pt.add(0.0, *(factor.sum() for factor in factors.values()))
        self._switches: list[Variable] = []
        if structure and rewrite:
            logp, self._switches = add_switches(logp, structure.traces)
        self._placeholders = {
            v: pt.tensor(dtype=v.dtype, shape=shapes[v.name]) for v in model.value_vars
        }
        self._placeholders |= {switch: switch.type() for switch in self._switches}
        for shared, value in data.items():
            self._placeholders[shared] = (
                pt.tensor(dtype=value.dtype, shape=value.shape)
                if is_input(value)
                else shared.type.make_constant(value.copy())
            )
        self.layout, writer = layout, DensityWriter(model, layout, self._placeholders, rewrite)
        self._program, self._summary = writer.write_density(logp, gradient, absorbing_zeros)
        self._terms = None
        if structure and with_terms:
            self._terms = writer.write_terms(structure.terms, structure.sizes, structure.owners)
        self._relaxed, names = None, [variable.name for variable in relaxed]
        if names and not self._summary.calls_python:
            self._relaxed = writer.write_relaxed_density(logp, names)
        self._relaxed_indices = layout.get_indices(relaxed if self._relaxed else [])
        self._latent_programs = {
            block: writer.write_vectors(block.parameters, block.order.size)
            for block in reversed(latent_blocks)
        }
        self._program.allocate_memory()

    def get_view(self, variable: Variable) -> np.ndarray:
        """Return the array in memory that holds `variable`, a value variable or shared data."""
        return self._program.get_view(self._placeholders[variable])

    def load_data(self, data: Mapping[Variable, Any]) -> None:
        """Copy each run-time input in `data` into the memory of the compiled functions."""
        for shared, value in data.items():
            if is_input(value):
                self.get_view(shared)[...] = value

    @cached_property
    def target(self) -> Target:
        """The functions for the kernels, with only the layout's fields of `ModelStructure`."""
        layout, terms, relaxed, d = (
            self.layout,
            self._terms,
            self._relaxed,
            self.layout.n_continuous,
        )
        shapes = tuple(block.shape for block in layout.blocks if not block.is_swept)
        return Target(
            self._program.compile_source("position, gradient, memory", LOGP_SIGNATURE),
            self._program.memory,
            ModelStructure(
                d, layout.size - d, layout.n_real, shapes, relaxed=self._relaxed_indices - d
            ),
            *self._summary,
            write_terms=terms.compile_source("position, terms, memory", LOGP_SIGNATURE)
            if terms
            else None,
            switches=tuple(map(self.get_view, self._switches)),
            relaxed_logp=relaxed.compile_source("position, gradient, memory", LOGP_SIGNATURE)
            if relaxed
            else None,
        )

    @cached_property
    def latent_functions(self) -> dict[IntegratedBlock, Callable[..., float]]:
        """The function that writes each latent block's parameters, in sampling order."""
        return {
            block: program.compile_source("position, output, memory", LOGP_SIGNATURE)
            for block, program in self._latent_programs.items()
        }

    def draw_latent_values(self, position: Vector, rng: np.random.Generator) -> tuple[Point, float]:
        """Return a draw of the latent blocks given `position`, and its conditional log density."""
        point, total = {}, 0.0
        for block, write_parameters in self.latent_functions.items():
            parameters = np.empty((len(block.parameters), block.order.size))
            write_parameters(position, parameters.ravel(), self._program.memory)
            values, logp = block.draw_values(parameters, rng)
            view = self.get_view(block.variable)  # which the next block's function reads
            view.ravel()[block.order] = values
            point[block.variable.name], total = view.copy(), total + logp
        return point, total

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("target", "latent_functions")}
