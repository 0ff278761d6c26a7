"""Idioms for matrix products, embeddings and normalizations with constant weights, as `nn` layers."""

import re
from typing import Any

from convcheck.codegen.spelling import call
from convcheck.graph.model import Node, Value, attribute, constant, is_used, name_of
from convcheck.graph.origin import origin_of
from convcheck.graph.weights import is_trained

from ..operators import indexing, matrices, normalization
from ..writer import TorchWriter, constant_shape, is_floating, rank_of, transposed_weight
from . import expressions

_EMBEDDING_NAME = re.compile(r"embed|wte|wpe", re.IGNORECASE)


def is_absent_or_zero(value: Value | None) -> bool:
    """Return whether a bias or initial state is absent, or is the untrained zeros that exporters write for none."""
    if value is None:
        return True
    producer = value.producer()
    if producer is not None and producer.op_type in ("Expand", "Slice"):
        return is_absent_or_zero(producer.inputs[0])
    array = constant(value)
    return array is not None and not is_trained(value) and not array.any()


def weights_and_options(weight: Value, bias: Value | None) -> tuple[dict[str, Value], dict[str, Any]]:
    """Return a layer's weights by name, and the constructor option that turns off a missing bias."""
    if bias is None:
        return {"weight": weight}, {"bias": False}
    return {"weight": weight, "bias": bias}, {}


def _linear(
    writer: TorchWriter, node: Node, x: Value, matrix: Value, bias: Value | None, transpose: bool
) -> str | None:
    """Write `nn.Linear`, or `F.linear` if a weight is tied to another layer.

    `transpose` says that `matrix` has a row for each input feature, whereas torch has one for each output feature.
    """
    weight = transposed_weight(matrix) or matrix
    if weight is not matrix:
        transpose = not transpose
    if weight.const_value is None or len(constant_shape(weight)) != 2 or not is_floating(weight):
        return None
    out_features, in_features = constant_shape(weight)
    if transpose:
        out_features, in_features = in_features, out_features
    if bias is not None and (bias.const_value is None or constant_shape(bias) != (out_features,)):
        return None
    weights, options = weights_and_options(weight, bias)
    layer = writer.layer(node, "Linear", (in_features, out_features), options, weights, transpose)
    if layer is not None:
        return f"{layer}({writer.text(x)})"
    tied = [f"{writer.text(weight)}.T" if transpose else writer.text(weight)]
    if bias is not None:
        tied.append(writer.text(bias))
    return call("F.linear", writer.text(x), *tied)


def gemm(
    writer: TorchWriter, node: Node, a: Value, b: Value, c: Value | None = None, *, transB: bool = False
) -> str | None:
    bias = None if is_absent_or_zero(c) else c
    return _linear(writer, node, a, b, bias, transpose=not transB)


def matmul(writer: TorchWriter, node: Node, a: Value, b: Value) -> str | None:
    """Write a linear layer. If the product's only consumer adds a trained bias, fuse that Add into the layer."""
    product = node.outputs[0]
    consumers = [] if product.is_graph_output() else list(product.consumers())
    if len(consumers) == 1 and consumers[0].op_type == "Add" and consumers[0].graph is node.graph:
        add = consumers[0]
        bias = next((value for value in add.inputs if is_trained(value)), None)
        if bias is not None:
            expression = _linear(writer, node, a, b, bias, transpose=True)
            if expression is not None:
                writer.fused[add] = product
                return expression
    return _linear(writer, node, a, b, None, transpose=True)


def gather(writer: TorchWriter, node: Node, x: Value, indices: Value, *, axis: int = 0) -> str | None:
    """Write `nn.Embedding` for an embedding lookup, and a subscript for any other Gather."""
    if axis == 0 and _is_embedding_lookup(node, x, indices):
        layer = writer.layer(node, "Embedding", constant_shape(x), {}, {"weight": x})
        if layer is not None:
            return f"{layer}({writer.text(indices)})"
    return expressions.gather(writer, node, x, indices, axis=axis)


def _is_embedding_lookup(node: Node, table: Value, indices: Value) -> bool:
    # nn.Embedding takes no negative index, so a table counts only if its names say that it is an embedding.
    origin = origin_of(node)
    names = " ".join([origin.module, origin.operator, name_of(table)])
    if not _EMBEDDING_NAME.search(names) or not is_trained(table) or len(constant_shape(table)) != 2:
        return False
    array = constant(indices)
    return array is None or bool((array >= 0).all())


def _norm_layer(
    writer: TorchWriter, node: Node, kind: str, sizes: tuple[Any, ...], options: dict[str, Any], **weights: Value
) -> list[str] | None:
    x = node.inputs[0]
    if x is None or any(map(is_used, node.outputs[1:])) or any(w.dtype != x.dtype for w in weights.values()):
        return None
    epsilon = attribute(node, "epsilon", 1e-5)
    is_default = abs(epsilon - 1e-5) < 1e-12
    layer = writer.layer(node, kind, sizes, {"eps": None if is_default else epsilon, **options}, weights)
    return None if layer is None else [f"{layer}({writer.text(x)})"]


def batch_norm(
    writer: TorchWriter, node: Node, x: Value, *weights: Value, epsilon: float = 0, momentum: float = 0.9
) -> list[str] | None:
    if rank_of(x) not in (2, 3, 4, 5):
        return None
    is_default = abs(momentum - 0.9) < 1e-6
    # ONNX's momentum weights the old statistics, and torch's the new ones.
    options = {"momentum": None if is_default else round(1 - momentum, 6)}
    named = dict(zip(("weight", "bias", "running_mean", "running_var"), weights, strict=True))
    return _norm_layer(
        writer, node, f"BatchNorm{max(rank_of(x) - 2, 1)}d", constant_shape(weights[0]), options, **named
    )


def layer_norm(
    writer: TorchWriter,
    node: Node,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 0,
) -> list[str] | None:
    sizes = constant_shape(scale)
    if x.shape is None or not _matches_scale(tuple(x.shape[axis:]), sizes):
        return None
    if bias is not None and constant_shape(bias) != sizes:
        return None
    weights, options = weights_and_options(scale, bias)
    normalized_shape = sizes[0] if len(sizes) == 1 else sizes
    return _norm_layer(writer, node, "LayerNorm", (normalized_shape,), options, **weights)


def _matches_scale(dims: tuple[Any, ...], scale_shape: tuple[int, ...]) -> bool:
    """Return whether the normalized axes have the scale's shape.

    An unknown size is taken to be the scale's, unless that is 1 and could be broadcast.
    """
    if len(dims) != len(scale_shape):
        return False
    pairs = zip(dims, scale_shape, strict=True)
    return all(dim == size or (not isinstance(dim, int) and size > 1) for dim, size in pairs)


def group_norm(
    writer: TorchWriter, node: Node, x: Value, scale: Value, bias: Value, *, num_groups: int = 0, epsilon: float = 0
) -> list[str] | None:
    """Write `nn.GroupNorm`, for InstanceNormalization too, which has one group for each channel."""
    if x.shape is None or constant_shape(scale) != (x.shape[1],):
        return None
    channels = x.shape[1]
    return _norm_layer(writer, node, "GroupNorm", (num_groups or channels, channels), {}, weight=scale, bias=bias)


IDIOMS: dict[Any, Any] = {
    matrices.gemm: gemm,
    matrices.matmul: matmul,
    indexing.gather: gather,
    normalization.batch_norm: batch_norm,
    normalization.layer_norm: layer_norm,
    normalization.group_norm: group_norm,
    normalization.instance_norm: group_norm,
}
