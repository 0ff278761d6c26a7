"""Reading an ONNX file and finding its external data."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from convcheck.errors import UsageError, brief
from convcheck.graph.model import Graph, all_nodes

from .zip_maps import remove_zip_maps

HAD_ZIP_MAPS = "had_zip_maps"
"""The key in a graph's `meta` that says whether it differs from its file in that way."""


def from_message(message: onnx.ModelProto) -> Graph:
    """Wrap a message, which this changes."""
    had_zip_maps = remove_zip_maps(message)
    graph = ir.serde.deserialize_model(message)
    graph.meta[HAD_ZIP_MAPS] = had_zip_maps
    return graph


def read_file(path: Path) -> Graph:
    """Read an ONNX file, and check each file of external data that it refers to."""
    damaged = f"{path} starts like an ONNX model but is cut short or damaged"
    try:
        graph = from_message(onnx.load(path, format="protobuf", load_external_data=False))
    except (DecodeError, ir.serde.SerdeError, ValueError) as error:
        raise UsageError(f"{damaged} ({brief(error)}). Save or download it again.") from error
    if not graph.opset_imports or not graph.graph.outputs:
        raise UsageError(f"{damaged} (it has no outputs or no opset). Save or download it again.")
    for scope in graph.graphs():
        for value in scope.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _resolve_external_data(value.const_value, path)
    for node in all_nodes(graph):
        for name, attr in list(node.attributes.items()):
            if isinstance(attr.value, ir.ExternalTensor):
                array = _resolve_external_data(attr.value, path).numpy()
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(array))
    return graph


def _resolve_external_data(tensor: ir.ExternalTensor, model: Path) -> ir.ExternalTensor:
    """Give the tensor its file's real path, after checking that the file is complete and in the model's folder."""
    file = (model.parent / tensor.location).resolve()
    # In a model hub's cache, the model and its data are both links into one other folder.
    if not any(file.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise UsageError(
            f"{model} reads weights from '{tensor.location}', which is outside its folder. "
            "Save the model with its data beside it."
        )
    if not file.is_file():
        raise UsageError(
            f"{model} keeps its weights in '{tensor.location}', which is missing. Put it beside the model."
        )
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise UsageError(
            f"{model} keeps its weights in '{tensor.location}', which is cut short. Save or download it again."
        )
    return ir.ExternalTensor(
        file, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=tensor.name or ""
    )
