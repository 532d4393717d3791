"""A model's log density as a function of stored draws, which are on their natural scale."""

from math import prod

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import graph_replace

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.density.unconstrain import build_forward_graph, require_free_variables
from pymc_vb.storage.stored_run import DIMS

_ROUNDING_FACTOR = 1000  # multiple of epsilon by which summation order may change a sum
_MIN_TOLERANCE = 1e-6  # nats, for terms that are all near 0


class NaturalDensity:
    """The terms of the log density at a *row*: all entries of the free variables, concatenated.

    The graph uses FAST_COMPILE mode, since compilation takes longer than the evaluations.

    Attributes
    ----------
    columns : dict
        For each free variable, the indices of its entries in a row, in an array of its shape.
    """

    def __init__(self, model: pm.Model, posterior: xr.Dataset, jacobian: bool = False) -> None:
        require_free_variables(model, posterior)
        self.model, self.columns, self.size = model, dict[str, np.ndarray](), 0
        shapes = model.eval_rv_shapes()
        for rv in model.free_RVs:
            shape = tuple(map(int, shapes[rv.name]))
            if (stored := self.transpose_to_model(posterior[rv.name]).shape[2:]) != shape:
                raise ValueError(
                    f"{rv.name!r} has shape {shape} in the model and {stored} in the run. Give "
                    "the model, with the data, that the run was sampled from."
                )
            self.columns[rv.name] = self.size + np.arange(prod(shape)).reshape(shape)
            self.size += prod(shape)
        naturals, values = build_forward_graph(model)
        terms = model.logp(sum=False, jacobian=jacobian)
        terms = [pt.as_tensor(term, allow_xtensor_conversion=True) for term in terms]
        terms = graph_replace(terms, dict(zip(model.value_vars, values, strict=True)), strict=False)
        self._term_function = pm.compile(
            list(naturals.values()), terms, mode="FAST_COMPILE", on_unused_input="ignore"
        )
        self._names = [variable.name for variable in model.basic_RVs + model.potentials]

    def transpose_to_model(self, variable: xr.DataArray) -> xr.DataArray:
        """Return `variable` with chain and draw first, then the model's order of dimensions."""
        dims = self.model.named_vars_to_dims.get(variable.name) or ()
        return variable.transpose(*DIMS, *(dims if set(dims) <= set(variable.dims) else ()), ...)

    def stack_rows(self, posterior: xr.Dataset) -> Matrix:
        """Return a row for each draw of `posterior`, ordered by chain and then by draw."""
        draw_count = prod(posterior.sizes[dim] for dim in DIMS)
        parts = [
            self.transpose_to_model(posterior[name]).values.reshape(draw_count, -1)
            for name in self.columns
        ]
        return np.concatenate(parts, axis=1, dtype=float)

    def is_continuous(self, name: str) -> bool:
        """Return whether the free variable `name` has a floating-point dtype."""
        return "float" in self.model[name].dtype

    def get_continuous_indices(self) -> np.ndarray:
        """Return the indices in a row of the entries that are not integers."""
        continuous = [c.ravel() for name, c in self.columns.items() if self.is_continuous(name)]
        return np.concatenate([np.empty(0, int), *continuous])

    def compute_terms(self, row: Vector) -> dict[str, np.ndarray]:
        """Return each variable's and potential's pointwise logp at `row`, or NaN if undefined."""
        values = (np.asarray(row[c], self.model[name].dtype) for name, c in self.columns.items())
        try:
            with np.errstate(all="ignore"):
                return dict(zip(self._names, self._term_function(*values), strict=True))
        except (ValueError, IndexError, AssertionError, np.linalg.LinAlgError):
            return dict.fromkeys(self._names, np.array(np.nan))

    def compute_logp(self, row: Vector) -> float:
        """Return the log density at `row`."""
        return sum_terms(self.compute_terms(row))


def sum_terms(terms: dict[str, np.ndarray]) -> float:
    """Return the sum of all entries of `terms`."""
    return sum(float(term.sum()) for term in terms.values())


def estimate_rounding_error(terms: dict[str, np.ndarray]) -> float:
    """Return a bound on the rounding error of any sum of `terms`, in nats."""
    rounding = sum(
        np.finfo(np.result_type(t, np.float32)).eps * abs(t).sum() for t in terms.values()
    )
    return _MIN_TOLERANCE + _ROUNDING_FACTOR * float(rounding)
