"""Rewrites a graph for numerical stability and for compilation with numba."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import pytensor
from pytensor.compile.mode import NUMBA
from pytensor.graph import Apply, Constant, FunctionGraph, Variable, node_rewriter
from pytensor.graph.rewriting.basic import MergeOptimizer, graph_rewriter, in2out
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType

from pymc_vb.density import (
    continuity,
    fusion,
    log_gamma,
    matrix_exponential,
    normal_gradient,
    scalar_loop,
    vectorisation,
)
from pymc_vb.density.latent_blocks import forward_backward, tridiagonal
from pymc_vb.density.pytensor_internals import (
    add_supervisor_to_fgraph,
    copy_inner_graph,
    deep_copy_op,
    get_numba_backend,
    iterate_nested_ops,
    runs_in_python,
)

# Positions in PyTensor's sequence of rewrites.
_MARK_POSITION = 0.01  # before parameter checks become switches
_UNROLL_POSITION = 1.55  # before the buffers of a scan are shortened
_INLINE_POSITION = 48.4
_VECTORISE_POSITION = 48.5  # after exp and log are stabilised
_MERGE_POSITION = 48.6
_FUSE_POSITION = 48.95  # after the branches of `ifelse` are extracted, and before PyTensor's fusion
_UNMARK_POSITION = 48.96


@cache
def register_with_numba() -> None:
    """Register the numba implementations of this package's Ops with PyTensor."""
    register = get_numba_backend().register_funcify_and_cache_key
    register(vectorisation.Vectorised)(vectorisation.make_numba_function)
    register(normal_gradient.InverseFromFactor)(normal_gradient.make_numba_function)
    register(scalar_loop.ScalarLoop)(scalar_loop.make_numba_function)
    register(matrix_exponential.StableExpm)(matrix_exponential.make_numba_function)
    register(log_gamma.LogGammaDifference)(log_gamma.make_numba_function)
    register(log_gamma.LogGammaDerivative)(log_gamma.make_numba_function)
    register(forward_backward.ForwardBackward)(forward_backward.make_numba_function)
    register(tridiagonal.TridiagonalSolve)(tridiagonal.make_numba_function)
    register(continuity.Inexact)(continuity.make_numba_function)


def stabilise_graph(outputs: Sequence[Variable], parameters: Sequence[Variable]) -> list[Variable]:
    """Return `outputs` with log gammas and matrix exponentials that are accurate at large values.

    `parameters` are the continuous inputs. The result runs in any mode, and has a gradient.
    """
    register_with_numba()
    outputs = list(outputs)
    if log_gamma.has_log_gamma(list(toposort(outputs)), parameters):
        graph = FunctionGraph(outputs=outputs, copy_inputs=False)
        MergeOptimizer().rewrite(graph)  # so that equal arguments are one variable
        outputs = rebuild_graph(
            graph.outputs, results=log_gamma.LogGammaStabiliser(parameters).rewrite_node
        )
    return rebuild_graph(outputs, results=_replace_expm) if _has_expm(outputs) else outputs


def _has_expm(outputs: Sequence[Variable]) -> bool:
    return any(
        matrix_exponential.is_expm(node)
        or (type(node.op) is Scan and _has_expm(node.op.inner_outputs))
        for node in toposort(outputs)
    )


def _replace_expm(node: Apply) -> list[Variable]:
    if type(node.op) is Scan and _has_expm(node.op.inner_outputs):
        step = copy_inner_graph(node.op)
        step = FunctionGraph(step.inputs, rebuild_graph(step.outputs, results=_replace_expm))
        return node.op.clone_with_inner_graph(step).make_node(*node.inputs).outputs
    return matrix_exponential.replace_expm(node)


def optimise_graph(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    check_bounds: bool = True,
    rewrite: bool = True,
    gradient_count: int = 0,
) -> FunctionGraph:
    """Return the graph of `outputs`, rewritten for numba so that invalid parameters give -inf.

    If `rewrite` is false, only PyTensor's and PyMC's rewrites are applied. The last
    `gradient_count` outputs are gradients, whose discontinuities cannot bias a sampler.
    """
    register_with_numba()
    graph = FunctionGraph(list(inputs), list(outputs), copy_inputs=False)
    specs = [pytensor.In(v, mutable=isinstance(v.type, RandomType)) for v in inputs]
    add_supervisor_to_fgraph(graph, specs)
    check_rewrite = (
        "local_check_parameter_to_ninf_switch" if check_bounds else "local_remove_check_parameter"
    )

    @node_rewriter([Scan])
    def unroll_scan(_: FunctionGraph, node: Apply) -> list[Variable] | None:
        return scalar_loop.unroll_scan(node, check_rewrite)

    exact: set[Variable] = set()

    @graph_rewriter
    def fuse_graph(current: FunctionGraph) -> None:
        if current is graph:  # an inner graph is not compiled by a `Program`
            fusion.fuse_graph(graph, exact)

    @graph_rewriter
    def vectorise_graph(current: FunctionGraph) -> None:
        fusion.propagate_static_shapes(current)
        MergeOptimizer().rewrite(current)
        value_count = len(current.outputs) - gradient_count * (current is graph)
        exact.update(continuity.find_exact_variables(current.outputs[:value_count]))
        for node in current.toposort():
            is_candidate = type(node.op) is Elemwise and node.outputs[0] not in exact
            if is_candidate and (replacement := vectorisation.vectorise_node(node)) is not None:
                current.replace(node.outputs[0], replacement)

    mode = NUMBA.including(check_rewrite)
    if rewrite:
        mode = mode.register(
            (in2out(continuity.mark_parameter_check, ignore_newtrees=True), _MARK_POSITION),
            (in2out(unroll_scan), _UNROLL_POSITION),
            (in2out(fusion.inline_symbolic_op, fusion.lift_parameter_check), _INLINE_POSITION),
            (vectorise_graph, _VECTORISE_POSITION),
            (MergeOptimizer(), _MERGE_POSITION),
            (fuse_graph, _FUSE_POSITION),
            (in2out(continuity.remove_mark), _UNMARK_POSITION),
        )
    with pytensor.config.change_flags(mode=mode, traceback__limit=0):
        mode.optimizer.rewrite(graph)
    for node in find_python_nodes(graph):
        _insert_copies(graph, node)
    return graph


def rebuild_graph(
    outputs: Sequence[Variable],
    inputs: Callable[[Apply, list[Variable]], list[Variable]] = lambda _, new_inputs: new_inputs,
    results: Callable[[Apply], list[Variable]] = lambda node: node.outputs,
    keep: Iterable[Variable] = (),
) -> list[Variable]:
    """Return a copy of the graph of `outputs` that shares the variables in `keep`.

    `inputs` maps an old node and its copied inputs to the inputs of the new node. `results` maps
    the new node to the variables that replace the outputs of the old one.
    """
    copies: dict[Variable, Variable] = {}
    for node in toposort(outputs, blockers=keep):
        new_inputs = inputs(node, [copies.get(variable, variable) for variable in node.inputs])
        new_node = node.clone_with_new_inputs(new_inputs, strict=False)
        copies |= zip(node.outputs, results(new_node), strict=True)
    return [copies.get(output, output) for output in outputs]


def find_python_nodes(graph: FunctionGraph) -> list[Apply]:
    """Return the nodes of `graph` that call Python, directly or in an inner graph."""
    nodes = [node for node in graph.toposort() if not isinstance(node.op, fusion.FusedLoops)]
    return [node for node in nodes if any(map(runs_in_python, iterate_nested_ops(node.op)))]


def _insert_copies(graph: FunctionGraph, node: Apply) -> None:
    """Copy the inputs and outputs of `node`, since compiled code reuses and overwrites arrays.

    An Op that caches its last input would otherwise never detect a change.
    """
    for index, variable in enumerate(node.inputs):
        if isinstance(variable.type, DenseTensorType) and not isinstance(variable, Constant):
            graph.change_node_input(node, index, deep_copy_op(variable))
    for output in node.outputs:
        if isinstance(output.type, DenseTensorType):
            graph.replace(output, deep_copy_op(output))
