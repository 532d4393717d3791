"""Converts a model's variables and terms to the arrays of a `ModelStructure`."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from pymc_vb.core.structure import NO_INDICES
from pymc_vb.density.layout import Layout
from pymc_vb.density.structure import TermStructure, find_families
from pymc_vb.density.sweep_plan import plan_sweeps
from pymc_vb.density.variables import count_categories, find_circular_variables, get_transform

_MIN_COUNT_ARRAY_SIZE = 8  # entries; for fewer, compiling count moves costs more than it saves


def find_count_arrays(
    model: pm.Model, variables: Sequence[Variable], shapes: Mapping[str, tuple[int, ...]]
) -> list[Variable]:
    """Return the non-categorical integer `variables` that are long vectors or multidimensional."""
    return [
        v
        for v in variables
        if v.dtype.startswith(("int", "uint")) and not count_categories(model, v.name)
        if prod(shapes[v.name]) >= _MIN_COUNT_ARRAY_SIZE or sum(n > 1 for n in shapes[v.name]) > 1
    ]


def build_structure_fields(
    model: pm.Model, variables: Sequence[Variable], layout: Layout, structure: TermStructure | None
) -> dict[str, Any]:
    """Return the `ModelStructure` fields from `model` and `structure`, except `relabelling`."""
    d, shapes = layout.n_continuous, {block.name: block.shape for block in layout.blocks}
    categories = {v.name: count_categories(model, v.name) for v in variables}
    angles = layout.get_indices(find_circular_variables(model, variables))
    bounded = layout.get_indices([v for v in variables if get_transform(model, v)])
    sweep_plan, chain_plans, planned = (
        plan_sweeps(structure, layout, categories) if structure else (None, (), NO_INDICES)
    )
    swept = [block for block in layout.blocks if block.is_swept]
    is_exact = np.array([bool(categories[block.name]) for block in swept], bool)
    counts = find_count_arrays(model, variables, shapes) if structure else []
    return {
        "angles": angles[angles < d],
        "has_exact_support": np.repeat(is_exact, [block.size for block in swept] or 0),
        "term_count": sum(structure.sizes) if structure and planned.size else 0,
        "sweep_plan": sweep_plan,
        "chain_plans": chain_plans,
        "planned": planned,
        "count_arrays": tuple(layout.get_indices([v]).reshape(shapes[v.name]) - d for v in counts),
        "bounded": np.setdiff1d(bounded[bounded < d], angles),
        "families": find_families(structure, layout, angles) if structure else (),
    }
