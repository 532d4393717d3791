"""Builds the graphs of a user's proposal: its total mass, its draw and its log density."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import CircularTransform
from pymc.exceptions import NotConstantValueError
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import constant_fold, rvs_in_graph
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors, clone_replace, graph_inputs, graph_replace
from pytensor.tensor.random.type import RandomType

from pymc_vb.density.layout import is_continuous

type Values = Mapping[Variable, Variable]


class ProposalGraph:
    """Builds the graphs of `proposal` with shared data as constants; raises if it is invalid.

    `origin` maps each of the model's value variables to an input of static shape, and
    `destination` each of those that the step owns. `data` lists the shared variables read.
    """

    def __init__(
        self,
        model: pm.Model,
        proposal: Callable[..., Any],
        natural: bool,
        origin: Values,
        destination: Values,
    ) -> None:
        self.model, self.origin, self.destination = model, origin, destination
        self.data: dict[SharedVariable, None] = {}
        self._rvs = [model.values_to_rvs[value] for value in destination]
        self._transforms = [model.rvs_to_transforms[rv] if natural else None for rv in self._rvs]
        self._origin_values = self._build_natural_values(origin)
        self._destination_values = self._build_natural_values({**origin, **destination})
        self._x, self._y = (
            [
                _specify_static_shape(rv_values[rv]) if natural else values[model.rvs_to_values[rv]]
                for rv in self._rvs
            ]
            for rv_values, values in (
                (self._origin_values, origin),
                (self._destination_values, destination),
            )
        )
        is_per_variable = (
            len(self._x) > 1
            and _accepts_arguments(proposal, 1)
            and not _accepts_arguments(proposal, len(self._x))
        )
        groups = [[x] for x in self._x] if is_per_variable else [self._x]
        self._draws = [
            draw
            for group in groups
            for draw in self._call_user_function("proposal", proposal, group)
        ]
        self._check_draws()
        self._proposed = [draw.type() for draw in self._draws]
        self._logp = self._derive_logp()

    @property
    def is_constrained(self) -> bool:
        """Whether the draws must satisfy an equality constraint, as on a simplex."""
        pairs = zip(self._y, self.destination.values(), strict=True)
        return any(y.type.shape != value.type.shape for y, value in pairs)

    def build_mass(self, mass: Any) -> Variable:
        """Return the graph of `mass` at the origin, or -inf for invalid proposal parameters."""
        masses = (
            self._call_user_function("mass", mass, self._x)
            if callable(mass)
            else [pt.as_tensor(mass)]
        )
        if len(masses) != 1 or np.prod(_infer_shape(masses[0]) or 1) != 1 or rvs_in_graph(masses):
            raise ValueError(
                "mass must return one number that is not random, the probability of proposing "
                "at all. Reduce a vector with mean() or prod()."
            )
        conditions = [
            condition
            for variable in ancestors([self._logp])
            if variable.owner and isinstance(variable.owner.op, CheckParameterValue)
            for condition in variable.owner.inputs[1:]
            if not set(self._proposed) & set(graph_inputs([condition]))
        ]
        return pt.switch(
            pt.all([np.array(True), *conditions]), masses[0].sum().astype("float64"), -np.inf
        )

    def build_draw(self) -> tuple[Variable, dict[str, Variable]]:
        """Return whether a draw is in the range of the transforms, and its values by name."""
        rv_values = self._origin_values | dict(zip(self._rvs, self._draws, strict=True))
        values, range_checks = [], [np.array(True)]
        for rv, transform, draw in zip(self._rvs, self._transforms, self._draws, strict=True):
            if transform is None:
                values.append(draw)
                continue
            y = draw.type()
            value = transform.forward(y, *rv.owner.inputs)
            # A transform may silently project a value from outside its range.
            error = abs(transform.backward(value, *rv.owner.inputs) - y)
            is_in_range = pt.all(error <= 1e-5 * (1 + abs(y)))
            value, is_in_range = self._substitute_variables(
                [value, is_in_range], rv_values | {y: draw}
            )
            values.append(value)
            range_checks.append(is_in_range)
        return pt.all(range_checks), {
            v.name: y for v, y in zip(self.destination, values, strict=True)
        }

    def build_log_density(self) -> Variable:
        """Return the log density of the destination's value variables, given the origin's."""
        (total,) = self._substitute_variables(
            [self._logp], dict(zip(self._proposed, self._y, strict=True))
        )
        values = self.destination.values()
        for rv, transform, value in zip(self._rvs, self._transforms, values, strict=True):
            if isinstance(transform, CircularTransform):  # draws lie in a single period
                total += pt.switch(pt.all(abs(value) <= np.pi), 0, -np.inf)
            elif transform is not None:
                jacobian = transform.log_jac_det(value, *rv.owner.inputs)
                total += self._substitute_variables([jacobian], self._destination_values)[0].sum()
        return total.astype("float64")

    def _build_natural_values(self, values: Values) -> dict[Variable, Variable]:
        rvs = self.model.free_RVs
        natural = self._substitute_variables(self.model.replace_rvs_by_values(rvs), values)
        return dict(zip(rvs, natural, strict=True))

    def _substitute_variables(
        self, graphs: Sequence[Variable], replacements: Values
    ) -> list[Variable]:
        """Return `graphs` with `replacements` applied and shared data replaced by constants."""
        substitutions = dict(replacements)
        for variable in graph_inputs(graphs, blockers=list(replacements)):
            if isinstance(variable, SharedVariable) and not isinstance(variable.type, RandomType):
                self.data[variable] = None
                substitutions[variable] = variable.type.make_constant(variable.get_value())
        return _replace_variables(graphs, substitutions)

    def _call_user_function(
        self, name: str, function: Callable[..., Any], x: list[Variable]
    ) -> list[Variable]:
        """Return `function(*x)`, with each model variable replaced by its value at the origin."""
        if not _accepts_arguments(function, len(x)):
            names = ", ".join(rv.name for rv in self._rvs)
            raise TypeError(
                f"{name} must take an argument for each of the step's variables ({names}). "
                "Change its arguments, or name the variables with `vars`."
            )
        try:
            with pm.Model(model=None):  # keeps a named distribution out of the user's model
                result = function(*x)
            results = result if isinstance(result, list | tuple) else [result]
            tensors = [pt.as_tensor(result) for result in results]
        except Exception as error:
            raise TypeError(
                f"{name} failed with {error!r}. It is called once, on a symbolic tensor, so build "
                "it from PyMC and PyTensor: pm.Normal.dist(x, 1), pt.switch in place of `if`, and "
                "pt.as_tensor(table)[x] to look a value up."
            ) from error
        return self._substitute_variables(tensors, self._origin_values)

    def _check_draws(self) -> None:
        if len(self._draws) != len(self._x):
            raise ValueError(
                f"proposal returned {len(self._draws)} distributions for {len(self._x)} "
                "variables. Return one for each, in the order of `vars`."
            )
        for rv, x, draw in zip(self._rvs, self._x, self._draws, strict=True):
            sources = [v for v in rvs_in_graph(draw) if not isinstance(v.type, RandomType)]
            if not sources:
                raise TypeError(
                    f"The proposal for {rv.name!r} is not random. Return a PyMC distribution, as "
                    "in `lambda x: pm.Normal.dist(x, 1)`, and not a draw or a value."
                )
            continuous = is_continuous(draw) and any(map(is_continuous, sources))
            if continuous != is_continuous(x) or is_continuous(draw) != continuous:
                kind, example = (
                    ("continuous", "pm.Normal.dist(x, 1)")
                    if is_continuous(x)
                    else ("discrete", "pm.DiscreteUniform.dist(x - 1, x + 1)")
                )
                raise TypeError(
                    f"{rv.name!r} is {kind}, but its proposal is not. Use a {kind} distribution, "
                    f"such as {example}."
                )
            if _infer_shape(draw) != x.type.shape:
                raise ValueError(
                    f"The proposal for {rv.name!r} has shape {_infer_shape(draw)}, but x has shape "
                    f"{x.type.shape}. Give the distribution `shape=x.shape`."
                )

    def _derive_logp(self) -> Variable:
        message = (
            "The proposal has no density that PyMC can derive, so it has no Hastings ratio. Use "
            "one distribution for each variable, with parameters that are not random, or a "
            "pm.Mixture, or a pm.CustomDist with a `logp`."
        )
        try:
            pairs = dict(zip(self._draws, self._proposed, strict=True))
            terms = list(conditional_logp(pairs, warn_rvs=False).values())
        except (NotImplementedError, RuntimeError) as error:
            raise ValueError(message) from error
        if len(terms) != len(self._draws) or rvs_in_graph(terms):
            raise ValueError(message)
        return pt.sum([term.sum() for term in terms])


def _replace_variables(graphs: Sequence[Variable], substitutions: Values) -> list[Variable]:
    """Return `graphs` with `substitutions` inserted uncopied, so that no draw is duplicated."""
    present = set(ancestors(graphs, blockers=list(substitutions)))
    used = [old for old in substitutions if old in present]
    placeholders = [old.type() for old in used]
    template = clone_replace(list(graphs), dict(zip(used, placeholders, strict=True)))
    filled = {
        placeholder: old.type.filter_variable(substitutions[old].astype(old.dtype))
        for old, placeholder in zip(used, placeholders, strict=True)
    }
    return graph_replace(template, filled, strict=False)


def _accepts_arguments(function: Callable[..., Any], argument_count: int) -> bool:
    """Return whether `function` binds `argument_count` arguments, only the first being optional."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*range(argument_count)).arguments
    except TypeError:
        return False
    return all(signature.parameters[name].default is signature.empty for name in list(bound)[1:])


def _infer_shape(variable: Variable) -> tuple[int, ...] | None:
    try:
        return tuple(int(length) for length in constant_fold(tuple(variable.shape)))
    except NotConstantValueError:
        return None


def _specify_static_shape(variable: Variable) -> Variable:
    """Return `variable` with a static shape."""
    return pt.specify_shape(variable, _infer_shape(variable)) if variable.ndim else variable
