"""Idioms for convolution, pooling and resizing."""

from typing import Any

import torch

from convcheck.codegen.spelling import call
from convcheck.graph.model import Node, Value, spec_of

from ..operators import convolution, sampling
from ..writer import TorchWriter, constant_shape, is_floating, rank_of
from .expressions import pad_call
from .layers import is_absent_or_zero, weights_and_options


def _size_argument(sizes: list[int] | tuple[int, ...] | None, default: int | None = None) -> Any:
    """Return per-axis sizes as torch takes them: one number if they are all equal, and None for the default."""
    if not sizes:
        return None
    if len(set(sizes)) > 1:
        return tuple(sizes)
    return None if sizes[0] == default else sizes[0]


def _explicit_pads(
    x: Value,
    kernel: list[int],
    auto_pad: str,
    pads: list[int] | None,
    strides: list[int] | None,
    dilations: list[int] | None,
) -> list[int] | None:
    """Return the pads with `auto_pad` resolved, or None if they depend on unknown sizes."""
    spatial_dims = (spec_of(x).shape or ())[2:]
    is_fixed = bool(spatial_dims) and all(isinstance(dim, int) for dim in spatial_dims)
    if auto_pad.startswith("SAME") and not is_fixed:
        return None
    sizes = [dim if isinstance(dim, int) else 1 for dim in spatial_dims]
    placeholder = torch.empty([1, 1, *sizes], device="meta")
    return convolution.window_geometry(placeholder, kernel, auto_pad, pads, strides, dilations)[0]


def _conv_layer(
    writer: TorchWriter, node: Node, x: str, weight: Value, bias: Value | None, group: int, **options: Any
) -> str | None:
    if node.op_type == "Conv":
        out_channels, in_per_group, *kernel = constant_shape(weight)
        channels = (in_per_group * group, out_channels)
    else:
        in_channels, out_per_group, *kernel = constant_shape(weight)
        channels = (in_channels, out_per_group * group)
    weights, bias_option = weights_and_options(weight, None if is_absent_or_zero(bias) else bias)
    groups = None if group == 1 else group
    options = {"kernel_size": _size_argument(kernel), **options, "groups": groups, **bias_option}
    layer = writer.layer(node, f"{node.op_type}{len(kernel)}d", channels, options, weights)
    return None if layer is None else f"{layer}({x})"


def conv(
    writer: TorchWriter,
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> str | None:
    kernel = list(constant_shape(weight)[2:])
    rank = len(kernel)
    if rank not in (1, 2, 3):
        return None
    pads = _explicit_pads(x, kernel, auto_pad, pads, strides, dilations)
    if pads is None:
        return None
    tensor = writer.text(x)
    if pads[:rank] == pads[rank:]:
        padding = _size_argument(pads[:rank], 0)
    else:  # The layer pads only symmetrically.
        tensor = pad_call(tensor, pads)
        padding = None
    options = {"stride": _size_argument(strides, 1), "padding": padding, "dilation": _size_argument(dilations, 1)}
    return _conv_layer(writer, node, tensor, weight, bias, group, **options)


def conv_transpose(
    writer: TorchWriter,
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> str | None:
    rank = len(constant_shape(weight)) - 2
    pads = pads or []
    if rank not in (1, 2, 3) or pads[:rank] != pads[rank:]:
        return None
    if max(output_padding or [0]) >= min(strides or [1]):
        return None
    options = {
        "stride": _size_argument(strides, 1),
        "padding": _size_argument(pads[:rank], 0),
        "dilation": _size_argument(dilations, 1),
        "output_padding": _size_argument(output_padding, 0),
    }
    return _conv_layer(writer, node, writer.text(x), weight, bias, group, **options)


def pool(
    writer: TorchWriter,
    node: Node,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    outputs: int = 1,
) -> list[str] | None:
    rank = len(kernel_shape)
    pads = _explicit_pads(x, kernel_shape, auto_pad, pads, strides, dilations)
    if pads is None or rank > 3 or outputs > 1 or _size_argument(dilations, 1):
        return None
    if spec_of(x).dtype not in ("float32", "float64"):
        return None
    # torch pads only symmetrically, and by at most half of the kernel.
    if pads[:rank] != pads[rank:] or any(2 * pad > size for pad, size in zip(pads, kernel_shape, strict=False)):
        return None
    is_average = node.op_type == "AveragePool"
    kernel_size = _size_argument(kernel_shape)
    stride = _size_argument(strides or [1])
    options = {
        "kernel_size": kernel_size,
        "stride": None if stride == kernel_size else stride,
        "padding": _size_argument(pads[:rank], 0),
    }
    if ceil_mode and auto_pad == "NOTSET":
        options["ceil_mode"] = True
    if is_average and any(pads) and not count_include_pad:
        options["count_include_pad"] = False
    function = f"F.avg_pool{rank}d" if is_average else f"F.max_pool{rank}d"
    return [call(function, writer.text(x), **options)]


def resize(
    writer: TorchWriter,
    node: Node,
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> str | None:
    """Write `F.interpolate` for integer scales, or for a linear resize to given sizes.

    In other cases torch places the samples differently from ONNX.
    """
    new_sizes = writer.integer_items(sizes) if sizes else None
    if rank_of(x) != 4 or not is_floating(x):
        return None
    if isinstance(scales, list) and scales[:2] == [1, 1] and all(scale % 1 == 0 for scale in scales):
        factors = [int(scale) for scale in scales[2:]]
        target = f"scale_factor={_size_argument(factors)}"
    elif new_sizes and mode == "linear" and "1" not in new_sizes[2:] and _keeps_batch_and_channels(x, new_sizes):
        target = f"size=({new_sizes[2]}, {new_sizes[3]})"
    else:
        return None
    coordinates = coordinate_transformation_mode.removeprefix("pytorch_")
    if mode == "linear" and coordinates in ("half_pixel", "align_corners"):
        align_corners = coordinates == "align_corners"
        return call("F.interpolate", writer.text(x), target, mode="bilinear", align_corners=align_corners)
    if mode == "nearest" and coordinates == "asymmetric" and nearest_mode == "floor":
        return call("F.interpolate", writer.text(x), target)
    return None


def _keeps_batch_and_channels(x: Value, new_sizes: list[str]) -> bool:
    """Return whether the first two axes keep their sizes. A dynamic size is assumed to be unchanged."""
    pairs = zip(new_sizes[:2], x.shape or (), strict=False)
    return all(new == str(old) or not new.isdigit() for new, old in pairs)


IDIOMS: dict[Any, Any] = {
    convolution.conv: conv,
    convolution.conv_transpose: conv_transpose,
    convolution.max_pool: pool,
    convolution.average_pool: pool,
    sampling.resize: resize,
}
