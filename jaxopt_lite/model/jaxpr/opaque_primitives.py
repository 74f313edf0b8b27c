"""Handlers for the primitives whose data flow the jaxpr does not show: external calls and mutable references."""

from jax.extend.core import JaxprEqn

from jaxopt_lite.model.jaxpr.interpreter import AbstractValue, Handlers, JaxprInterpreter, Values
from jaxopt_lite.model.jaxpr.use_graph import ROOT_VERTEX


def _handle_external_call(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    """Treat a call on data and one weight as one layer. The order of several weights in one call is unknown."""
    leaves, graph = interpreter.leaves, interpreter.graph
    views = [view for operand in operands for view in operand.live_views]
    weight_paths = {view.path for view in views if leaves[view.path].axes.outputs}
    has_stack = any(view.get_param_axes(range(len(view.axes))) & set(leaves[view.path].axes.stack) for view in views)
    if len(weight_paths) > 1 or has_stack:
        return interpreter.merge_operands(eqn, [operand.mark_ambiguous() for operand in operands])
    if not views or not any(operand.is_data for operand in operands):
        return interpreter.merge_operands(eqn, operands)
    parent = graph.join_vertices(operand.vertex for operand in operands)
    vertex = graph.join_vertices([graph.add_use(view, parent, is_matmul=view.path in weight_paths) for view in views])
    return [AbstractValue(vertex=vertex, is_data=True) for _ in eqn.outvars]


def _handle_ref_access(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    """Propagate a read of an entire ref. Raise for any other access that involves parameters."""
    is_read = eqn.primitive.name == "get"
    if is_read and eqn.params["tree"].num_nodes == 1:
        return operands[:1]
    if paths := [view.path for operand in operands for view in operand.live_views]:
        subject = f"parameter {paths[0]!r}"
    elif not is_read and any(operand.vertex != ROOT_VERTEX for operand in operands):
        subject = "an array that depends on the parameters"
    else:
        return interpreter.merge_operands(eqn, operands)
    raise ValueError(
        f"read_model cannot track {subject} through {'an indexed read of' if is_read else 'a write to'} a jax.Ref. "
        "Pass an apply function that uses arrays there, or read the entire ref with ref[...] and index the result."
    )


HANDLERS: Handlers = {
    **dict.fromkeys(("pure_callback", "io_callback", "ffi_call", "pallas_call"), _handle_external_call),
    **dict.fromkeys(("get", "swap", "addupdate"), _handle_ref_access),
}
