"""Convolution, pooling and resizing, in the forms that torch has."""

from typing import Any

import torch

from convcheck.codegen.spelling import call
from convcheck.graph.model import Node, Value, spec_of

from ..operators import convolution, sampling
from ..writer import TorchWriter, is_floating, rank_of, shape_of
from .expressions import padded
from .layers import is_absent


def _brief(sizes: list[int] | tuple[int, ...] | None, default: int | None = None) -> Any:
    """One number for all axes where they agree, and None for the default."""
    if sizes and len(set(sizes)) > 1:
        return tuple(sizes)
    return None if not sizes or sizes[0] == default else sizes[0]


def _pads(x: Value, kernel: list[int], auto_pad: str, *window: list[int] | None) -> list[int] | None:
    """None if they depend on sizes that are not known."""
    space = (spec_of(x).shape or ())[2:]
    if auto_pad.startswith("SAME") and not (space and all(isinstance(size, int) for size in space)):
        return None
    like = torch.empty([1, 1, *(size if isinstance(size, int) else 1 for size in space)], device="meta")
    return convolution.window_geometry(like, kernel, auto_pad, *window)[0]


def _convolution(
    write: TorchWriter, node: Node, x: str, weight: Value, bias: Value | None, group: int, **options: Any
) -> str | None:
    first, second, *kernel = shape_of(weight)
    channels = (second * group, first) if node.op_type == "Conv" else (first, second * group)
    weights = {"weight": weight} | ({} if bias is None or is_absent(bias) else {"bias": bias})
    options = {"kernel_size": _brief(kernel), **options, "groups": _brief([group], 1)}
    options["bias"] = None if "bias" in weights else False
    layer = write.layer(node, f"{node.op_type}{len(kernel)}d", channels, options, weights)
    return layer and f"{layer}({x})"


def conv(
    write: TorchWriter,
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
    kernel = list(shape_of(weight)[2:])
    if len(kernel) not in (1, 2, 3) or (pads := _pads(x, kernel, auto_pad, pads, strides, dilations)) is None:
        return None
    is_even = pads[: len(kernel)] == pads[len(kernel) :]
    padding = _brief(pads[: len(kernel)], 0) if is_even else None
    options = {"stride": _brief(strides, 1), "padding": padding, "dilation": _brief(dilations, 1)}
    given = write.text(x) if is_even else padded(write.text(x), pads)
    return _convolution(write, node, given, weight, bias, group, **options)


def conv_transpose(
    write: TorchWriter,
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
    rank, pads = len(shape_of(weight)) - 2, pads or []
    if rank not in (1, 2, 3) or pads[:rank] != pads[rank:] or max(output_padding or [0]) >= min(strides or [1]):
        return None
    options = {"stride": _brief(strides, 1), "padding": _brief(pads[:rank], 0), "dilation": _brief(dilations, 1)}
    return _convolution(
        write, node, write.text(x), weight, bias, group, **options, output_padding=_brief(output_padding, 0)
    )


def pool(
    write: TorchWriter,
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
    rank, pads = len(kernel_shape), _pads(x, kernel_shape, auto_pad, pads, strides, dilations)
    if (
        pads is None
        or rank > 3
        or outputs > 1
        or _brief(dilations, 1)
        or spec_of(x).dtype not in ("float32", "float64")
    ):
        return None
    if pads[:rank] != pads[rank:] or any(2 * pad > size for pad, size in zip(pads, kernel_shape, strict=False)):
        return None
    is_mean, stride = node.op_type == "AveragePool", _brief(strides or [1])
    options = {
        "kernel_size": _brief(kernel_shape),
        "stride": None if stride == _brief(kernel_shape) else stride,
        "padding": _brief(pads[:rank], 0),
        "ceil_mode": (ceil_mode and auto_pad == "NOTSET") or None,
        "count_include_pad": False if is_mean and any(pads) and not count_include_pad else None,
    }
    return [call(f"F.{'avg' if is_mean else 'max'}_pool{rank}d", write.text(x), **options)]


def resize(
    write: TorchWriter,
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
    """Whole factors, and sizes for a linear one. With others, torch places the samples in its own way."""
    wanted = write.items(sizes) if sizes else None
    if rank_of(x) != 4 or not is_floating(x):
        return None
    if isinstance(scales, list) and scales[:2] == [1, 1] and all(scale % 1 == 0 for scale in scales):
        target = f"scale_factor={_brief([int(scale) for scale in scales[2:]])}"
    elif wanted and mode == "linear" and "1" not in wanted[2:] and _keeps_channels(x, wanted):
        target = f"size=({wanted[2]}, {wanted[3]})"
    else:
        return None
    how = coordinate_transformation_mode.removeprefix("pytorch_")
    if mode == "linear" and how in ("half_pixel", "align_corners"):
        return call("F.interpolate", write.text(x), target, mode="bilinear", align_corners=how == "align_corners")
    is_repeat = mode == "nearest" and (how, nearest_mode) == ("asymmetric", "floor")
    return call("F.interpolate", write.text(x), target) if is_repeat else None


def _keeps_channels(x: Value, wanted: list[str]) -> bool:
    return all(new == str(old) or not new.isdigit() for new, old in zip(wanted[:2], x.shape or (), strict=False))


IDIOMS: dict[Any, Any] = {
    convolution.conv: conv,
    convolution.conv_transpose: conv_transpose,
    convolution.max_pool: pool,
    convolution.average_pool: pool,
    sampling.resize: resize,
}
