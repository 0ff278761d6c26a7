"""A frozen GraphDef as a function, between the tensors that the user names or that look like its ends."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from convcheck.errors import UsageError, brief, listing, suggestion
from convcheck.plugins import LoadOptions

from .calling import Calling, spec_of
from .vetting import vet_graph

_NEVER_OUTPUTS = frozenset({"Const", "NoOp", "Assert", "Placeholder", "PlaceholderWithDefault"})


def load_frozen(path: Path, is_text: bool, options: LoadOptions) -> tuple[Calling, tuple[str, ...]]:
    """Also gives notes on what was assumed."""
    definition = tf.compat.v1.GraphDef()
    try:
        text_format.Parse(path.read_bytes(), definition) if is_text else definition.ParseFromString(path.read_bytes())
    except (message.DecodeError, text_format.ParseError) as error:
        raise UsageError(f"{path} is cut short or damaged ({brief(error)}). Save or download it again.") from error
    if not options.trust_code:
        vet_graph(path, definition)
    whole = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(definition, name=""), [])
    read = {name.lstrip("^").partition(":")[0] for node in definition.node for name in node.input}
    ends = [node.name for node in definition.node if node.name not in read and node.op not in _NEVER_OUTPUTS]
    ends = [name for name in ends if whole.graph.get_operation_by_name(name).outputs]
    outputs = {name: _tensor(whole.graph, name, path) for name in options.outputs or ends}
    inputs = {name: _tensor(whole.graph, name, path) for name in options.inputs}
    needed = _upstream(list(outputs.values()), {tensor.name for tensor in inputs.values()})
    if any(operation.type in ("VariableV2", "VarHandleOp") for operation in needed):
        raise UsageError(f"{path} has variables but not their values. Freeze it, or give the SavedModel.")
    inputs |= {operation.name: operation.outputs[0] for operation in needed if operation.type == "Placeholder"}
    function = whole.prune(list(inputs.values()), outputs)
    notes = (f"its outputs are taken to be {listing(outputs)}; --output chooses others",) * (not options.outputs)
    specs = tuple(spec_of(name, tensor) for name, tensor in inputs.items())
    return Calling(specs, lambda given: function(*(given[name] for name in inputs))), notes


def _tensor(graph: Any, name: str, path: Path) -> Any:
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError) as error:
        remedy = suggestion(name, (operation.name for operation in graph.get_operations())) or " Name one of its nodes."
        raise UsageError(f"{path} has no tensor '{name}'.{remedy}") from error


def _upstream(tensors: list[Any], fed: set[str]) -> list[Any]:
    """The operations that compute `tensors` from those in `fed`, in the graph's order."""
    pending, found = list(tensors), set()
    while pending:
        tensor = pending.pop()
        if tensor.name not in fed and tensor.op not in found:
            found.add(tensor.op)
            pending += tensor.op.inputs
    return [operation for tensor in tensors[:1] for operation in tensor.graph.get_operations() if operation in found]
