"""Compiles a model's log density with no run-time fallback, and compares it with PyMC's."""

from functools import partial

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import SharedVariable
from pytensor.graph import graph_inputs
from pytensor.scalar import ScalarType
from pytensor.tensor.elemwise import Elemwise

from pymc_vb.core.target import LOGP_SIGNATURE
from pymc_vb.density import fusion, graph, vector_math, vectorisation
from pymc_vb.density.layout import Layout
from pymc_vb.density.program import Program
from pymc_vb.density.pytensor_internals import is_inlinable, iterate_nested_ops
from pymc_vb.density.scalar_loop import ScalarLoop

each_backend = pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.full)])


def build_scan(*arguments, **options):
    return pytensor.scan(*arguments, **options, return_updates=False)


def compile_graph(function_graph, inputs):
    """Return an optimised graph of `inputs` as a function of arrays."""
    program, outputs = Program(), [variable.type() for variable in function_graph.outputs]
    names = [program.declare_input(variable) for variable in (*outputs, *inputs)]
    for name, result in zip(names, program.write_graph_call(function_graph), strict=False):
        program.write_lines(f"store_array({name}, 0, {result})")
    program.allocate_memory()
    function = program.compile_source("memory", numba.none(numba.uint8[::1]))

    def evaluate_outputs(*arrays):
        for variable, array in zip(inputs, arrays, strict=True):
            program.get_view(variable)[...] = array
        function(program.memory)
        return [program.get_view(variable).copy() for variable in outputs]

    return evaluate_outputs


def list_vectorised_functions(ops):
    """Return the name of each use of `vector_math.FUNCTIONS` in `ops` and in their loops."""
    statements = [s for op in ops for loop in getattr(op, "loops", []) for s in loop.statements]
    names = [getattr(op, "function", None) for op in ops] + [s.operation for s in statements]
    return sorted(name for name in names if name in vector_math.FUNCTIONS)


def interpret_graph(function_graph, arguments):
    """Evaluate an optimised graph in Python, with this package's own loops and approximations."""
    values = dict(zip(function_graph.inputs, arguments, strict=True))

    def get_value(variable):
        value = values[variable] if variable in values else variable.data
        if isinstance(variable.type, ScalarType):
            return np.asarray(value, variable.dtype)[()]
        return np.array(value, variable.dtype)

    for node in function_graph.toposort():
        results = interpret_node(node, *map(get_value, node.inputs))
        values |= zip(node.outputs, results, strict=True)
    return list(map(get_value, function_graph.outputs))


def interpret_node(node, *inputs):
    if is_inlinable(node.op):
        return interpret_graph(node.op.fgraph, inputs)
    if isinstance(node.op, vectorisation.Vectorised):
        return [
            vectorisation.make_array_function(node.op.function)(inputs[0].ravel()).reshape(
                inputs[0].shape
            )
        ]
    if isinstance(node.op, ScalarLoop):
        scope = {name: partial(interpret_scalar, n) for name, n in node.op.scalar_nodes.items()}
        exec(node.op.text, scope := scope | {"np": np})
        results = scope["loop"](*inputs)
        return results if node.nout > 1 else [results]
    if type(node.op) is Elemwise and node.nin + node.nout > 32:  # too many for `perform`
        arrays = np.broadcast_arrays(*inputs)
        rows = list(map(node.op.scalar_op.impl, *(array.flat for array in arrays)))
        return np.array(rows, float).T.reshape(node.nout, *arrays[0].shape)
    storage = [[None] for _ in node.outputs]
    node.op.perform(node, list(inputs), storage)
    return [cell[0] for cell in storage]


def interpret_scalar(node, *inputs):
    results = interpret_node(node, *inputs)
    return results if node.nout > 1 else results[0]


class CompiledModel:
    """The rewritten log density and gradient of `model`. `ops` lists the optimised graph's Ops.

    If `jit` is false the graph is interpreted without fused loops, which skips most compilation.
    """

    def __init__(self, model, gradient=True, jit=True):
        self.model, self.origin, logp = model, model.initial_point(0), model.logp()
        shapes = {name: value.shape for name, value in self.origin.items()}
        self.layout = Layout(model.value_vars, shapes, set())
        self._data = {
            v: pt.tensor(dtype=v.dtype, shape=v.get_value().shape)
            for v in graph_inputs([logp])
            if isinstance(v, SharedVariable)
        }
        inputs = {v: pt.tensor(dtype=v.dtype, shape=shapes[v.name]) for v in model.value_vars}
        optimised = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(graph, "estimate_cost", lambda g: optimised.append(g) or 0)
            if not jit:  # keeps large constants in the graph
                patch.setattr(Program, "write_graph_call", lambda _, g: ["result"] * len(g.outputs))
                patch.setattr(fusion, "fuse_graph", lambda *_: None)
            writer = graph.DensityWriter(model, self.layout, inputs | self._data)
            self._program, summary = writer.write_density(logp, gradient, False)
        self.has_gradient = summary.has_gradient
        self.ops = [op for node in optimised[0].apply_nodes for op in iterate_nested_ops(node.op)]
        self._graph, self._function = optimised[0], None
        if jit:
            self._program.allocate_memory()
            self._function = self._program.compile_source(
                "position, gradient, memory", LOGP_SIGNATURE
            )

    def evaluate_logp(self, position):
        position, gradient = np.array(position, float, ndmin=1), np.zeros(self.layout.n_continuous)
        if self._function is None:
            point = self.layout.update_point(self.origin, position)
            arguments = [point[value.name] for value in self.model.value_vars]
            arguments += [shared.get_value() for shared in self._data]
            with np.errstate(all="ignore"):
                logp, *gradients = interpret_graph(self._graph, arguments)
            return logp, np.concatenate(gradients or [gradient], axis=None)
        for shared, variable in self._data.items():
            self._program.get_view(variable)[...] = shared.get_value()
        return self._function(position, gradient, self._program.memory), gradient

    def assert_matches_pymc(self, rtol=1e-9, mode="FAST_COMPILE"):
        """Compare at three seeded points near the initial point."""
        model, rng = self.model, np.random.default_rng(1)
        outputs = [model.logp(), *([model.dlogp()] if self.has_gradient else [])]
        reference = model.compile_fn(outputs, inputs=model.value_vars, mode=mode)
        for _ in range(3):
            position = self.layout.flatten_point(self.origin)
            position[: self.layout.n_continuous] += rng.uniform(-0.5, 0.5, self.layout.n_continuous)
            expected_logp, *expected_gradient = reference(
                self.layout.update_point(self.origin, position)
            )
            logp, gradient = self.evaluate_logp(position)
            np.testing.assert_allclose(logp, expected_logp, rtol)
            assert np.isfinite(expected_logp), "the generated model has no density here"
            for expected in expected_gradient:
                np.testing.assert_allclose(gradient, expected, 1000 * rtol, rtol, equal_nan=False)
