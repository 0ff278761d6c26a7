"""Products, tables and normalizations with constant weights, as torch's layers."""

import re
from typing import Any

from convcheck.graph.model import Node, Value, attribute, constant, is_used, name_of
from convcheck.graph.origin import origin_of
from convcheck.graph.weights import is_trained

from ..operators import indexing, matrices, normalization
from ..writer import TorchWriter, is_floating, rank_of, shape_of, transposed_weight
from . import expressions

_TABLE_OF_VECTORS = re.compile(r"embed|wte|wpe", re.IGNORECASE)


def is_absent(bias: Value | None) -> bool:
    """Exporters write zeros for a bias that the layer does not have."""
    if bias is not None and (node := bias.producer()) is not None and node.op_type in ("Expand", "Slice"):
        return is_absent(node.inputs[0])
    array = constant(bias)
    return bias is None or (array is not None and not is_trained(bias) and not array.any())


def _linear(
    write: TorchWriter, node: Node, x: Value, matrix: Value, bias: Value | None, is_flipped: bool
) -> str | None:
    """`is_flipped` says that `matrix` has a row for each input, where torch has one for each output."""
    weight = transposed_weight(matrix) or matrix
    is_flipped ^= weight is not matrix
    if weight.const_value is None or len(shape_of(weight)) != 2 or not is_floating(weight):
        return None
    outputs, inputs = shape_of(weight)[:: -1 if is_flipped else 1]
    if bias is not None and (bias.const_value is None or shape_of(bias) != (outputs,)):
        return None
    weights = {"weight": weight} | ({} if bias is None else {"bias": bias})
    options = {"bias": False if bias is None else None}
    if (layer := write.layer(node, "Linear", (inputs, outputs), options, weights, is_flipped)) is not None:
        return f"{layer}({write.text(x)})"
    tied = [write.text(weight) + ".T" * is_flipped, *([] if bias is None else [write.text(bias)])]
    return f"F.linear({', '.join([write.text(x), *tied])})"


def gemm(
    write: TorchWriter, node: Node, a: Value, b: Value, c: Value | None = None, *, transB: bool = False
) -> str | None:
    return _linear(write, node, a, b, None if is_absent(c) else c, not transB)


def matmul(write: TorchWriter, node: Node, a: Value, b: Value) -> str | None:
    """With the bias, if that is all that reads the product."""
    product = node.outputs[0]
    readers = [] if product.is_graph_output() else list(product.consumers())
    if len(readers) == 1 and readers[0].op_type == "Add" and readers[0].graph is node.graph:
        bias = next((value for value in readers[0].inputs if is_trained(value)), None)
        if bias is not None and (expression := _linear(write, node, a, b, bias, True)) is not None:
            write.absorbed[readers[0]] = product
            return expression
    return _linear(write, node, a, b, None, True)


def gather(write: TorchWriter, node: Node, x: Value, indices: Value, *, axis: int = 0) -> str | None:
    """nn.Embedding takes no negative index, so only a table that is known as one becomes one."""
    origin = origin_of(node)
    is_table = _TABLE_OF_VECTORS.search(" ".join([origin.module, origin.operator, name_of(x)]))
    if is_table and is_trained(x) and len(shape_of(x)) == 2 and not axis:
        known = constant(indices)
        is_safe = known is None or (known >= 0).all()
        if is_safe and (layer := write.layer(node, "Embedding", shape_of(x), {}, {"weight": x})):
            return f"{layer}({write.text(indices)})"
    return expressions.gather(write, node, x, indices, axis=axis)


def _norm(
    write: TorchWriter, node: Node, kind: str, sizes: tuple[Any, ...], options: dict[str, Any], **weights: Value
) -> list[str] | None:
    x = node.inputs[0]
    if x is None or any(map(is_used, node.outputs[1:])) or any(w.dtype != x.dtype for w in weights.values()):
        return None
    epsilon = attribute(node, "epsilon", 1e-5)
    layer = write.layer(node, kind, sizes, {"eps": None if abs(epsilon - 1e-5) < 1e-12 else epsilon} | options, weights)
    return None if layer is None else [f"{layer}({write.text(x)})"]


def batch_norm(
    write: TorchWriter, node: Node, x: Value, *weights: Value, epsilon: float = 0, momentum: float = 0.9
) -> list[str] | None:
    if rank_of(x) not in (2, 3, 4, 5):
        return None
    options = {"momentum": None if abs(momentum - 0.9) < 1e-6 else round(1 - momentum, 6)}
    named = dict(zip(("weight", "bias", "running_mean", "running_var"), weights, strict=True))
    return _norm(write, node, f"BatchNorm{max(rank_of(x) - 2, 1)}d", shape_of(weights[0]), options, **named)


def layer_norm(
    write: TorchWriter,
    node: Node,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 0,
) -> list[str] | None:
    sizes = shape_of(scale)
    tail = None if x.shape is None else tuple(x.shape[axis:])
    # A size that is not known is taken to be the scale's, unless that is 1 and could be broadcast.
    fits = tail is not None and len(tail) == len(sizes)
    fits = fits and all(a == b or (not isinstance(a, int) and b > 1) for a, b in zip(tail or (), sizes, strict=True))
    if not fits or (bias is not None and shape_of(bias) != sizes):
        return None
    weights = {"weight": scale} | ({} if bias is None else {"bias": bias})
    shape = sizes[0] if len(sizes) == 1 else sizes
    return _norm(write, node, "LayerNorm", (shape,), {"bias": False if bias is None else None}, **weights)


def group_norm(
    write: TorchWriter, node: Node, x: Value, scale: Value, bias: Value, *, num_groups: int = 0, epsilon: float = 0
) -> list[str] | None:
    """InstanceNormalization too, as a group for each channel."""
    if x.shape is None or shape_of(scale) != (x.shape[1],):
        return None
    return _norm(write, node, "GroupNorm", (num_groups or x.shape[1], x.shape[1]), {}, weight=scale, bias=bias)


IDIOMS: dict[Any, Any] = {
    matrices.gemm: gemm,
    matrices.matmul: matmul,
    indexing.gather: gather,
    normalization.batch_norm: batch_norm,
    normalization.layer_norm: layer_norm,
    normalization.group_norm: group_norm,
    normalization.instance_norm: group_norm,
}
