"""Loading a frozen GraphDef as a function. Its inputs and outputs are inferred unless the user names them."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from convcheck.errors import UsageError, brief, listing, suggestion
from convcheck.plugins import LoadOptions

from .calling import CallingConvention, spec_of
from .code_scan import scan_graph_def

_NEVER_OUTPUTS = frozenset({"Const", "NoOp", "Assert", "Placeholder", "PlaceholderWithDefault"})


def load_graph_def(path: Path, is_text: bool, options: LoadOptions) -> tuple[CallingConvention, tuple[str, ...]]:
    """Load a frozen GraphDef. Return the way to call it, and notes on what was inferred."""
    graph_def = _parse(path, is_text)
    if not options.trust_code:
        scan_graph_def(path, graph_def)
    imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph_def, name=""), [])
    graph = imported.graph
    output_names = options.outputs or _infer_outputs(graph_def, graph)
    outputs = {name: _find_tensor(graph, name, path) for name in output_names}
    inputs = {name: _find_tensor(graph, name, path) for name in options.inputs}
    needed = _upstream_operations(graph, list(outputs.values()), {tensor.name for tensor in inputs.values()})
    if any(operation.type in ("VariableV2", "VarHandleOp") for operation in needed):
        raise UsageError(f"{path} has variables but not their values. Freeze it, or give the SavedModel.")
    inputs |= {operation.name: operation.outputs[0] for operation in needed if operation.type == "Placeholder"}
    function = imported.prune(list(inputs.values()), outputs)
    specs = tuple(spec_of(name, tensor) for name, tensor in inputs.items())
    convention = CallingConvention(specs, lambda given: function(*(given[name] for name in inputs)))
    if options.outputs:
        return convention, ()
    return convention, (f"its outputs are assumed to be {listing(outputs)}; pass --output to choose others",)


def _parse(path: Path, is_text: bool) -> Any:
    graph_def = tf.compat.v1.GraphDef()
    try:
        if is_text:
            text_format.Parse(path.read_bytes(), graph_def)
        else:
            graph_def.ParseFromString(path.read_bytes())
    except (message.DecodeError, text_format.ParseError) as error:
        raise UsageError(f"{path} is cut short or damaged ({brief(error)}). Save or download it again.") from error
    return graph_def


def _infer_outputs(graph_def: Any, graph: Any) -> list[str]:
    """Name the nodes that compute a tensor which no other node reads."""
    consumed = {name.lstrip("^").partition(":")[0] for node in graph_def.node for name in node.input}
    sinks = [node.name for node in graph_def.node if node.name not in consumed and node.op not in _NEVER_OUTPUTS]
    return [name for name in sinks if graph.get_operation_by_name(name).outputs]


def _find_tensor(graph: Any, name: str, path: Path) -> Any:
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError) as error:
        remedy = suggestion(name, (operation.name for operation in graph.get_operations())) or " Name one of its nodes."
        raise UsageError(f"{path} has no tensor '{name}'.{remedy}") from error


def _upstream_operations(graph: Any, outputs: list[Any], input_names: set[str]) -> list[Any]:
    """List the operations that compute `outputs` from the named inputs, in the graph's order."""
    pending = list(outputs)
    found = set()
    while pending:
        tensor = pending.pop()
        if tensor.name not in input_names and tensor.op not in found:
            found.add(tensor.op)
            pending += tensor.op.inputs
    return [operation for operation in graph.get_operations() if operation in found]
