"""Reading an ONNX file and finding its external data."""

from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from convcheck.errors import UsageError, brief
from convcheck.graph import storage
from convcheck.graph.model import Graph, all_nodes


def read_file(path: Path) -> Graph:
    damaged = f"{path} starts like an ONNX model but is cut short or damaged"
    try:
        graph = storage.load(path)
    except (DecodeError, ir.serde.SerdeError, ValueError) as error:
        raise UsageError(f"{damaged} ({brief(error)}). Save or download it again.") from error
    if not graph.opset_imports or not graph.graph.outputs:
        raise UsageError(f"{damaged} (it has no outputs or no opset). Save or download it again.")
    for scope in graph.graphs():
        for value in scope.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _located(value.const_value, path)
    for node in all_nodes(graph):
        for name, attr in list(node.attributes.items()):
            if isinstance(attr.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(_located(attr.value, path).numpy()))
    return graph


def _located(tensor: ir.ExternalTensor, model: Path) -> ir.ExternalTensor:
    """The tensor under its file's real path, once that is known to be whole and inside the model's folder."""
    file = (model.parent / tensor.location).resolve()
    # In a model hub's cache, the model and its data are both links into one other folder.
    if not any(file.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise UsageError(
            f"{model} wants weights from '{tensor.location}', which is outside its folder. "
            "Save the model with its data beside it."
        )
    if not file.is_file():
        raise UsageError(
            f"{model} keeps its weights in '{tensor.location}', which is missing. Put it beside the model."
        )
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise UsageError(f"'{tensor.location}', the weights of {model}, is cut short. Save or download it again.")
    return ir.ExternalTensor(
        file, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=tensor.name or ""
    )
