"""Graphs as files and as protobuf messages."""

from pathlib import Path

import onnx
import onnx_ir as ir

from convcheck.graph.model import Graph, weight_bytes

LARGEST_MESSAGE = 1 << 30
"""The most bytes of weights to put in one protobuf message. Protobuf's own limit is 2 GB."""

# ONNX Runtime's shape inference cannot read external data, so shapes and axes must stay in the file.
_LARGEST_INLINE_TENSOR = 1024


def save(graph: Graph, path: Path) -> None:
    """Write the graph, with its weights in a file beside it that readers map instead of loading."""
    ir.save(
        graph.clone(),
        path,
        format="protobuf",
        external_data=f"{path.name}.data",
        size_threshold_bytes=_LARGEST_INLINE_TENSOR,
    )


def save_beside_weights(graph: Graph, path: Path) -> None:
    """Write a subgraph of a graph that was loaded from the same folder. The file refers to that graph's weights."""
    ir.save(graph, path, format="protobuf")


def export(graph: Graph, path: Path) -> None:
    """Write the graph for the user: as one file, unless the weights are too large for that."""
    if weight_bytes(graph) > LARGEST_MESSAGE:
        save(graph, path)
    else:
        path.write_bytes(to_proto(graph).SerializeToString())


def files_of(path: Path) -> list[Path]:
    """List the files of a saved graph: the graph itself, and its weights if they are separate."""
    return [file for file in (path, path.with_name(f"{path.name}.data")) if file.exists()]


def load(path: Path) -> Graph:
    return ir.load(path.absolute(), format="protobuf")


def to_proto(graph: Graph) -> onnx.ModelProto:
    """Serialize the graph and its weights into one protobuf message."""
    graph = graph.clone()
    for scope in graph.graphs():
        for value in scope.initializers.values():
            tensor = value.const_value
            if isinstance(tensor, ir.ExternalTensor):
                value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype, name=value.name)
    return ir.serde.serialize_model(graph)
