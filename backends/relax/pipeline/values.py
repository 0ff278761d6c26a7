"""What `rewriting` knows of each value of the function: its contents, or how to compute it in either layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, te

from convcheck.tensors import Array

from . import products, windows
from .processor import Processor
from .products import Window

_FUSES_WHAT_FOLLOWS = 4
"""Relax's kOutEWiseFusable."""

Labels = dict[str, tuple[str, ...]]
"""The ids of the nodes that a variable of `main` computes, under its name."""


def to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


@dataclass
class Tensor:
    """Has at least one of its forms. The others are made when they are first asked for."""

    shape: tuple[int, ...]
    dtype: str
    plain: Any = None
    last: Any = None
    """With the second axis moved to the end."""
    array: Array | None = None
    convolution: "Convolution | None" = None
    padding: "tuple[Tensor, tuple[int, ...]] | None" = None
    """A map, and the zeros around it."""
    transpose: "tuple[Tensor, list[int]] | None" = None

    @property
    def prefers_last(self) -> bool:
        return (
            self.last is not None
            or self.convolution is not None
            or (self.padding is not None and self.padding[0].prefers_last)
        )


@dataclass(frozen=True)
class Convolution:
    """Not yet emitted, so that a scale and a shift that follow can go into its weights."""

    x: Tensor
    weights: Array
    groups: int
    window: Window
    label: tuple[str, ...]
    scale: Array | None = None
    shift: Array | None = None

    def then(self, label: tuple[str, ...], scale: Array | None, shift: Array | None) -> "Convolution":
        """Both are float64, with an element for each channel."""
        label = (*self.label, *label)
        if scale is None:
            return replace(
                self, label=label, shift=shift if self.shift is None or shift is None else self.shift + shift
            )
        moved = replace(
            self,
            label=label,
            scale=scale if self.scale is None else self.scale * scale,
            shift=None if self.shift is None else self.shift * scale,
        )
        return moved if shift is None else moved.then((), None, shift)


class Emitter:
    def __init__(self, builder: relax.BlockBuilder, processor: Processor) -> None:
        self.builder, self.processor = builder, processor
        self.labels: Labels = {}
        self.label: tuple[str, ...] = ()
        """For what is emitted next."""
        self._kernels: dict[object, tuple[Any, Any]] = {}

    def emit(self, expression: Any) -> Any:
        variable = self.builder.emit(expression)
        self.labels[variable.name] = self.label
        return variable

    def constant(self, array: Array) -> Any:
        return relax.const(tvm.runtime.tensor(np.asarray(array, order="C")))

    def plain(self, x: Tensor) -> Any:
        if x.plain is None and x.array is not None:
            x.plain = self.constant(x.array)
        elif x.plain is None and x.transpose is not None:
            x.plain = self._permuted(*x.transpose)
        elif x.plain is None and x.padding is not None and not x.prefers_last:
            x.plain = self._padded(self.plain(x.padding[0]), x.padding[1], 2)
        elif x.plain is None:
            x.plain = self._moved(
                self.last(x), [x.shape[a] for a in to_last(len(x.shape))], np.argsort(to_last(len(x.shape))).tolist()
            )
        return x.plain

    def last(self, x: Tensor, rank: int = 0) -> Any:
        """As it is seen in a broadcast to `rank` axes."""
        shape = (1,) * (rank - len(x.shape)) + x.shape
        if not x.shape:
            return self.plain(x)
        if x.array is not None:
            return self.constant(x.array.reshape(shape).transpose(to_last(len(shape))))
        if shape != x.shape:
            return self._moved(self.emit(relax.op.reshape(self.plain(x), shape)), list(shape), to_last(rank))
        if x.last is None and x.convolution is not None:
            self.last(x.convolution.x)
            outer, self.label = self.label, x.convolution.label
            x.last, self.label = self._convolved(x.convolution), outer
        elif x.last is None and x.padding is not None:
            x.last = self._padded(self.last(x.padding[0]), x.padding[1], 1)
        elif x.last is None and x.transpose is not None:
            x.last = self._permuted(x.transpose[0], [x.transpose[1][axis] for axis in to_last(len(shape))])
        elif x.last is None:
            x.last = self._moved(self.plain(x), list(shape), to_last(len(shape)))
        return x.last

    def kernel(self, function: Callable[..., te.Tensor], tensors: list[Any], *options: Any) -> Any:
        """A call of one of our kernels, into which TVM will fuse the operators behind it and none before it."""
        types = tuple((tuple(map(int, tensor.ty.shape)), str(tensor.ty.dtype)) for tensor in tensors)
        if (key := (function, types, options)) not in self._kernels:
            inputs = [
                te.placeholder([tvm.tirx.IntImm("int64", n) for n in shape], dtype, "input") for shape, dtype in types
            ]
            result = function(*inputs, *options)
            made = te.create_prim_func([*inputs, result], "int64").without_attr("global_symbol")
            name = self.builder.add_func(made.with_attr("op_pattern", _FUSES_WHAT_FOLLOWS), function.__name__)
            self._kernels[key] = name, relax.TensorType(products.sizes_of(result), types[0][1])
        name, kind = self._kernels[key]
        return self.emit(relax.call_tir(name, tensors, kind))

    def _permuted(self, x: Tensor, order: list[int]) -> Any:
        if not x.prefers_last:
            return self._moved(self.plain(x), list(x.shape), order)
        held = to_last(len(order))
        return self._moved(self.last(x), [x.shape[axis] for axis in held], [held.index(axis) for axis in order])

    def _moved(self, x: Any, shape: list[int], order: list[int]) -> Any:
        if order == sorted(order):
            return x
        long = [axis for axis in order if shape[axis] > 1]
        is_view = long == sorted(long)
        return self.emit(relax.op.reshape(x, [shape[a] for a in order]) if is_view else relax.op.permute_dims(x, order))

    def _padded(self, x: Any, pads: tuple[int, ...], first_axis: int) -> Any:
        half = len(pads) // 2
        widths = [0, 0] * first_axis + [p for pair in zip(pads[:half], pads[half:], strict=True) for p in pair]
        return self.emit(relax.op.nn.pad(x, widths + [0, 0] * (2 - first_axis)))

    def _convolved(self, conv: Convolution) -> Any:
        window, dtype, (columns, each, *_) = conv.window, conv.x.dtype, conv.weights.shape
        weights = conv.weights.transpose(*range(2, conv.weights.ndim), 1, 0)
        weights = weights if conv.scale is None else weights * conv.scale.astype(dtype)
        if each == 1 and columns == conv.groups and math.prod(window.size) <= windows.MOST_TAPS:
            y = self.kernel(windows.depthwise, [self.last(conv.x), self.constant(weights[..., 0, :])], window)
        else:
            rows, depth = conv.x.shape[0] * math.prod(window.result), each * math.prod(window.size)
            tile = self.processor.tile(rows, columns // conv.groups, depth, dtype, must_divide=conv.groups > 1)
            operands = [self.last(conv.x), self.constant(products.packed(weights, tile))]
            y = self.kernel(products.convolution, operands, columns, conv.groups, window, tile)
        is_shifted = conv.shift is not None and conv.shift.any()
        return (
            self.emit(relax.op.add(y, self.constant(conv.shift.astype(dtype))))
            if conv.shift is not None and is_shifted
            else y
        )
