"""Convolution, pooling and resizing, on channels-last maps."""

import math
from collections.abc import Sequence

from convcheck.codegen.spelling import call, literal
from convcheck.graph.model import Value, constant
from convcheck.graph.weights import is_trained

from .writer import Last, Operator, TensorFlowWriter, require, shape


def _padded(
    write: TensorFlowWriter,
    x: Value,
    spans: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    fill: float = 0,
) -> tuple[str, str]:
    """The input, and TensorFlow's name for the padding that is left to do."""
    rank = len(spans)
    totals = [max((math.ceil(n / s) - 1) * s + k - n, 0) for n, s, k in zip(shape(x)[2:], strides, spans, strict=True)]
    same = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    pads = {"SAME_UPPER": same, "SAME_LOWER": same[rank:] + same[:rank]}.get(auto_pad, list(pads) or [0] * 2 * rank)
    if pads == same or not any(pads):
        return write.last(x), "SAME" if any(pads) else "VALID"
    pairs = [[0, 0], *map(list, zip(pads[:rank], pads[rank:], strict=True)), [0, 0]]
    return write.body.assign(call("tf.pad", write.last(x), literal(pairs), constant_values=fill or None)), "VALID"


def conv(
    write: TensorFlowWriter,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> str:
    _, each, *kernel = shape(weight)
    rank = len(kernel)
    strides, dilations = list(strides or [1] * rank), list(dilations or [1] * rank)
    require(max(strides) == 1 or max(dilations) == 1, "a convolution with both strides and dilations")
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    given, padding = _padded(write, x, spans, strides, pads, auto_pad)
    options = {"padding": padding, "dilations": dilations if max(dilations) > 1 else None}
    if group > 1 and each == 1 and rank == 2 and strides[0] == strides[1]:
        filters = write.arranged(weight, "depthwise", lambda a: a.transpose(2, 3, 1, 0).reshape(*kernel, group, -1))
        y = call("tf.nn.depthwise_conv2d", given, filters, strides=[1, *strides, 1], **options)
    else:
        filters = write.arranged(weight, "filters", lambda a: a.transpose(*range(2, 2 + rank), 1, 0))
        y = call(f"tf.nn.conv{rank}d" if rank == 2 else "tf.nn.convolution", given, filters, strides=strides, **options)
    array = constant(bias)  # Exporters write zeros for a bias that the layer does not have.
    return Last(
        y
        if bias is None or (array is not None and not array.any() and not is_trained(bias))
        else f"{y} + {write.text(bias)}"
    )


def pool(
    write: TensorFlowWriter,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> str:
    is_max, kernel = write.node.op_type == "MaxPool", list(kernel_shape)
    strides, pads = list(strides or [1] * len(kernel)), list(pads or [0] * 2 * len(kernel))
    require(max(dilations or [1]) == 1 and x.dtype is not None and x.dtype.is_floating_point(), "this form of pooling")
    if ceil_mode and auto_pad == "NOTSET":
        reach = [(n - 1) * s + k for n, s, k in zip(shape(write.result)[2:], strides, kernel, strict=True)]
        ends = [max(r - n - p, e) for r, n, p, e in zip(reach, shape(x)[2:], pads, pads[len(kernel) :], strict=False)]
        require(is_max or ends == pads[len(kernel) :], "ceil_mode for an average")
        pads[len(kernel) :] = ends
    given, padding = _padded(write, x, kernel, strides, pads, auto_pad, -math.inf if is_max else 0)
    if not is_max and count_include_pad and padding == "SAME":
        require(auto_pad == "NOTSET", "this form of pooling")
        pairs = [[0, 0], *map(list, zip(pads, pads[len(kernel) :], strict=False)), [0, 0]]
        given, padding = call("tf.pad", given, literal(pairs)), "VALID"
    require(is_max or count_include_pad or given == write.last(x), "an average that leaves out such padding")
    return Last(call(f"tf.nn.{'max' if is_max else 'avg'}_pool", given, ksize=kernel, strides=strides, padding=padding))


def resize(
    write: TensorFlowWriter,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "",
) -> str:
    """The other forms are lowered to gathers."""
    old, new, factors = shape(x), shape(write.result), constant(scales)
    is_exact = factors is None or not (factors % 1).any()
    is_usual = (
        mode == "linear" and coordinate_transformation_mode.removeprefix("pytorch_") == "half_pixel" and not antialias
    )
    is_image = (
        len(old) == 4 and old[:2] == new[:2] and min(new[2:]) > 1 and x.dtype is not None and x.dtype.name == "FLOAT"
    )
    require(is_exact and is_usual and is_image and keep_aspect_ratio_policy == "stretch", "this form of Resize")
    return Last(f"tf.image.resize({write.last(x)}, {list(new[2:])})")


OPERATORS: dict[str, Operator] = {"Conv": conv, "MaxPool": pool, "AveragePool": pool, "Resize": resize}
