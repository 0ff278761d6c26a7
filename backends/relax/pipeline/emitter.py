"""Emitting Relax code for lazy tensors: layout changes, pending operators, and calls of our kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, te

from convcheck.graph.model import release
from convcheck.tensors import Array

from ..private_tvm import OPAQUE, OUT_ELEMENTWISE_FUSABLE
from . import gemm, windows
from .processor import Processor, Tile
from .sizes import Size, are_equal, is_one, is_static, number_or_none, product, simplified, sizes_of
from .values import Label, Labels, LazyTensor, PendingConvolution, nhwc_order
from .written import Writer, kernel_from, signature
from .written.depthwise import Depthwise, depthwise
from .written.winograd import Winograd, winograd


class Emitter:
    """A block builder that materializes lazy tensors, and labels each new variable with its graph nodes."""

    def __init__(self, builder: relax.BlockBuilder, processor: Processor) -> None:
        self.processor = processor
        self.labels: Labels = {}
        self.label: Label = ()
        """The label for the variables that are emitted next."""
        self._builder = builder
        self._kernels: dict[object, relax.Call] = {}
        self._packed_weights: dict[tuple[int, int], Any] = {}

    def emit(self, expression: Any) -> Any:
        """Bind an expression to a new variable, and return the variable."""
        variable = self._builder.emit(expression)
        self.labels[variable.name] = self.label
        return variable

    def emit_like(self, call: relax.Call, operands: list[Any]) -> Any:
        """Emit a copy of `call` with other operands."""
        return self.emit(relax.Call(call.op, operands, call.attrs, call.ty_args))

    def constant(self, array: Array) -> Any:
        return relax.const(tvm.runtime.tensor(np.asarray(array, order="C")))

    def packed_constant(self, weights: LazyTensor, tile: Tile) -> Any:
        """Pack a constant matrix for `gemm.dense`, only once: an unrolled loop uses the same weights at every step."""
        assert weights.array is not None
        key = (id(weights), tile.columns)
        if key not in self._packed_weights:
            self._packed_weights[key] = self.constant(gemm.pack_columns(weights.array, tile))
            release(weights.array)
        return self._packed_weights[key]

    def expression(self, value: Any) -> Any:
        """Turn a `LazyTensor`, a list of values or an expression into an expression in the original layout."""
        if isinstance(value, list):
            return relax.Tuple([self.expression(item) for item in value])
        return self.original(value) if isinstance(value, LazyTensor) else value

    def original(self, x: LazyTensor) -> Any:
        """Return the expression for `x` in its original layout, and emit it on first use."""
        if x.original is None:
            x.original = self._emit_original(x)
        return x.original

    def nhwc(self, x: LazyTensor, rank: int = 0) -> Any:
        """Return the expression for `x` in NHWC. As in a broadcast, `x` first gets leading axes up to `rank`."""
        if not x.shape:
            return self.original(x)
        shape = (1,) * (rank - len(x.shape)) + x.shape
        order = nhwc_order(len(shape))
        if x.array is not None:
            return self.constant(x.array.reshape(shape).transpose(order))
        if rank > len(x.shape):
            expanded = self.emit(relax.op.reshape(self.original(x), shape))
            return self._transpose(expanded, list(shape), order)
        if x.nhwc is None:
            x.nhwc = self._emit_nhwc(x)
        return x.nhwc

    def permute(self, x: LazyTensor, order: list[int]) -> Any:
        """Emit `x` with its axes in `order`, starting from the layout that `x` prefers."""
        if not x.prefers_nhwc:
            return self._transpose(self.original(x), list(x.shape), order)
        stored_order = nhwc_order(len(order))
        stored_shape = [x.shape[axis] for axis in stored_order]
        return self._transpose(self.nhwc(x), stored_shape, [stored_order.index(axis) for axis in order])

    def tile(self, rows: Size, columns: Size, depth: Size, dtype: str, must_divide: bool = False) -> Tile:
        return self.processor.tile(
            number_or_none(rows), number_or_none(columns), number_or_none(depth), dtype, must_divide
        )

    def call_kernel(self, define: Callable[..., te.Tensor], tensors: list[Any], *options: Any) -> Any:
        """Emit a call of the kernel that `define(*tensors, *options)` describes. The kernel is named after `define`.

        TVM will fuse the operators that follow the call into the kernel, but none that precede it.
        An option that is a list holds sizes, which may be symbolic.
        """
        key = (define, repr(_types_of(tensors)), repr(options))
        if key not in self._kernels:
            self._kernels[key] = self._defined(define, tensors, options, fuses=bool(tensors))
        return self._call_like(self._kernels[key], tensors)

    def call_written(
        self, write: Writer, tensors: list[Any], shape: Sequence[Size], *options: Any, fuses: bool = True
    ) -> Any:
        """Like `call_kernel`, for a kernel whose loops `write` writes out. Its result has this shape."""
        key = (write, repr(_types_of(tensors)), repr((shape, options)))
        if key not in self._kernels:
            call = self._defined(signature, tensors, [list(shape)], fuses)
            kernel = kernel_from(write, self._builder.get()[call.args[0]], options)
            name = self._builder.add_func(kernel, write.__name__)
            self._kernels[key] = relax.call_tir(name, call.args[1], call.ty_args[0])
        return self._call_like(self._kernels[key], tensors)

    def _defined(
        self, define: Callable[..., te.Tensor], tensors: list[Any], options: Sequence[Any], fuses: bool
    ) -> relax.Call:
        def with_options(inputs: list[te.Tensor], size_lists: list[list[Size]]) -> te.Tensor:
            sizes = map(sizes_of, size_lists)  # TVM has put the kernel's own variables into these.
            return define(*inputs, *(next(sizes) if isinstance(option, list) else option for option in options))

        return self._builder.call_te(
            with_options,
            [relax.Var("input", tensor_type) for tensor_type in _types_of(tensors)],
            [list(map(simplified, option)) for option in options if isinstance(option, list)],
            primfunc_name_hint=define.__name__,
            primfunc_attrs={"op_pattern": OUT_ELEMENTWISE_FUSABLE if fuses else OPAQUE},
        )

    def _call_like(self, call: relax.Call, tensors: list[Any]) -> Any:
        name, arguments = call.args
        size_arguments = arguments.fields[len(tensors) :]
        return self.emit(relax.call_tir(name, [*tensors, *size_arguments], call.ty_args[0]))

    def retyped(self, x: LazyTensor, shape: tuple[Size, ...]) -> LazyTensor:
        """Give a tensor another formula for the same shape."""
        if x.convolution is not None and x.nhwc is None:
            return replace(x, shape=shape)
        if x.prefers_nhwc:
            nhwc_shape = [shape[axis] for axis in nhwc_order(len(shape))]
            return LazyTensor(shape, x.dtype, nhwc=self._cast(self.nhwc(x), nhwc_shape))
        return LazyTensor(shape, x.dtype, original=self._cast(self.original(x), shape))

    def _cast(self, x: Any, shape: Sequence[Size]) -> Any:
        if are_equal(sizes_of(x.ty.shape.values), shape):
            return x
        return self.emit(relax.op.broadcast_to(x, shape))

    def _emit_original(self, x: LazyTensor) -> Any:
        if x.array is not None:
            return self.constant(x.array)
        if x.transpose is not None:
            return self.permute(*x.transpose)
        if x.padding is not None and not x.prefers_nhwc:
            unpadded, pads = x.padding
            return self._pad(self.original(unpadded), pads, is_nhwc=False)
        order = nhwc_order(len(x.shape))
        return self._transpose(self.nhwc(x), [x.shape[axis] for axis in order], np.argsort(order).tolist())

    def _emit_nhwc(self, x: LazyTensor) -> Any:
        order = nhwc_order(len(x.shape))
        if x.convolution is not None:
            self.nhwc(x.convolution.x)  # Emitted first, so that the input does not get the convolution's label.
            outer_label = self.label
            self.label = x.convolution.label
            result = self._convolve(x.convolution, [x.shape[axis] for axis in order])
            self.label = outer_label
            return result
        if x.padding is not None:
            unpadded, pads = x.padding
            return self._pad(self.nhwc(unpadded), pads, is_nhwc=True)
        if x.transpose is not None:
            source, permutation = x.transpose
            return self.permute(source, [permutation[axis] for axis in order])
        return self._transpose(self.original(x), list(x.shape), order)

    def _transpose(self, x: Any, shape: list[Size], order: list[int]) -> Any:
        """Permute the axes of an expression. A permutation that only moves axes of size 1 is a reshape."""
        if order == sorted(order):
            return x
        long_axes = [axis for axis in order if not is_one(shape[axis])]
        if long_axes == sorted(long_axes):
            return self.emit(relax.op.reshape(x, [shape[axis] for axis in order]))
        return self.emit(relax.op.permute_dims(x, order))

    def _pad(self, x: Any, pads: tuple[int, ...], is_nhwc: bool) -> Any:
        half = len(pads) // 2
        spatial = [width for pair in zip(pads[:half], pads[half:], strict=True) for width in pair]
        widths = [0, 0, *spatial, 0, 0] if is_nhwc else [0, 0, 0, 0, *spatial]
        return self.emit(relax.op.nn.pad(x, widths))

    def _convolve(self, conv: PendingConvolution, shape: list[Size]) -> Any:
        window = conv.window
        dtype = conv.x.dtype
        out_channels, group_channels, *_ = conv.weights.shape
        taps = math.prod(window.size)
        weights = conv.weights.transpose(*range(2, conv.weights.ndim), 1, 0)  # OIHW to HWIO
        may_write = self.processor.writes_loops
        is_depthwise = group_channels == 1 and out_channels == conv.groups
        plan = lines = None
        if may_write and 1 < conv.groups == out_channels / group_channels and is_static(shape[-2], conv.x.shape[-1]):
            lines = Depthwise.choose(self.processor, window, out_channels, group_channels, dtype)
        if may_write and conv.groups == 1:
            plan = Winograd.choose(self.processor, window, shape, group_channels, dtype)
        if conv.scale is not None:
            weights = weights * conv.scale.astype(dtype if plan is None else np.float64)

        if plan is not None:
            y = self.call_written(winograd, [self.nhwc(conv.x), self.constant(plan.weights(weights))], shape, plan)
        elif lines is not None:
            operands = [self.nhwc(conv.x), self.constant(lines.weights(weights))]
            y = self.call_written(depthwise, operands, shape, lines)
        elif is_depthwise and taps <= windows.MAX_TAPS:
            operands = [self.nhwc(conv.x), self.constant(weights[..., 0, :])]
            y = self.call_kernel(windows.depthwise, operands, window, shape[1:-1])
        else:
            columns = out_channels // conv.groups
            tile = self.tile(product(shape[:-1]), columns, group_channels * taps, dtype, must_divide=conv.groups > 1)
            operands = [self.nhwc(conv.x), self.constant(gemm.pack_columns(weights, tile))]
            y = self.call_kernel(gemm.convolution, operands, out_channels, conv.groups, window, shape[1:-1], tile)

        if conv.shift is not None and conv.shift.any():
            return self.emit(relax.op.add(y, self.constant(conv.shift.astype(dtype))))
        return y


def _types_of(tensors: list[Any]) -> list[relax.TensorType]:
    """Later passes simplify the sizes of a call's tensors, and fuse only a kernel that has them written alike."""
    return [relax.TensorType(list(map(simplified, x.ty.shape.values)), x.ty.dtype) for x in tensors]
