"""The main function again, with constants folded into weights, maps kept channels-last, and our own kernels.

Each rule gets a call and its operands, and gives its result, or None to leave the call as it is.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from convcheck.tensors import Array

from . import products, rows, windows
from .processor import Processor
from .products import Window
from .values import Convolution, Emitter, Labels, Tensor, to_last

_FLOATS = ("float32", "float64")
_ELEMENTWISE = {
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "where", "clip", "astype", "negative"),
    *("abs", "sqrt", "rsqrt", "exp", "log", "erf", "tanh", "sigmoid", "round", "floor", "ceil", "isnan", "square"),
    *("less", "greater", "equal", "less_equal", "greater_equal", "logical_and", "logical_or", "logical_not"),
    *("nn.relu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.leakyrelu", "nn.softplus"),
}
# The importers apply these to weights. TVM's own folding would compile a kernel for each.
_FOLDED: dict[str, Callable[..., Any]] = {
    "isnan": np.isnan,
    "where": np.where,
    "multiply": np.multiply,
    "add": np.add,
    "less": np.less,
}


def rewritten(module: tvm.IRModule, processor: Processor, labels: Labels) -> tuple[tvm.IRModule, Labels]:
    """A function with branches or computed shapes is left as it is."""
    module = relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))
    main = module["main"]
    bindings = [binding for block in main.body.blocks for binding in block.bindings]
    if not main.is_pure or not all(
        isinstance(b, relax.VarBinding) and not isinstance(b.value, relax.If) for b in bindings
    ):
        return module, labels
    builder = relax.BlockBuilder(module)
    rewriter = _Rewriter(builder, processor, Counter(used for b in bindings for used in getattr(b.value, "args", ())))
    builder.begin_scope(main.params)
    builder._begin_dataflow_block()
    for binding in bindings:
        rewriter.label = labels.get(binding.var.name, ())
        rewriter.bind(binding)
    result = builder.emit_output(rewriter.expression(rewriter.value(main.body.body)))
    body = relax.SeqExpr([builder._end_block()], result)
    builder.end_scope()
    builder.update_func(
        module.get_global_var("main"),
        builder.normalize(relax.Function(main.params, body, main.ret_ty, True, main.attrs)),
    )
    return relax.transform.DeadCodeElimination()(builder.get()), rewriter.labels


def _static(kind: Any) -> tuple[tuple[int, ...], str] | None:
    sizes = getattr(kind.shape, "values", None) if isinstance(kind, relax.TensorType) else None
    if sizes is None or not all(isinstance(size, tvm.tirx.IntImm) and size.value > 0 for size in sizes):
        return None
    return tuple(size.value for size in sizes), str(kind.dtype)


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


class _Rewriter(Emitter):
    def __init__(self, builder: relax.BlockBuilder, processor: Processor, readers: Counter[Any]) -> None:
        super().__init__(builder, processor)
        self._readers = readers
        self._values: dict[Any, Any] = {}

    def value(self, expression: Any) -> Any:
        """A `Tensor`, a list for a tuple, or else the expression."""
        if isinstance(expression, relax.Tuple):
            return list(map(self.value, expression.fields))
        if isinstance(expression, relax.TupleGetItem):
            items = self.value(expression.tuple_value)
            return (
                items[expression.index] if isinstance(items, list) else self._held(self.emit(items[expression.index]))
            )
        if expression not in self._values:
            self._values[expression] = self._held(expression)
        return self._values[expression]

    def expression(self, value: Any) -> Any:
        if isinstance(value, list):
            return relax.Tuple(list(map(self.expression, value)))
        return self.plain(value) if isinstance(value, Tensor) else value

    def bind(self, binding: relax.VarBinding) -> None:
        call = binding.value
        if not isinstance(call, relax.Call):
            self._values[binding.var] = self.value(call)
            return
        name, operands = getattr(call.op, "name", "").removeprefix("relax."), list(map(self.value, call.args))
        if name == "shape_to_tensor" and (sizes := _static(relax.TensorType(call.args[0].ty.values or [0], "int64"))):
            self._values[binding.var] = Tensor((len(sizes[0]),), "int64", array=np.array(sizes[0]))
            return
        rule = _Rewriter._elementwise if name in _ELEMENTWISE else _RULES.get(name)
        kind = _static(binding.var.ty.fields[0] if name == "nn.batch_norm" else binding.var.ty)
        tensors = [x for operand in operands[:1] for x in (operand if isinstance(operand, list) else [operand])]
        found = None
        if rule is not None and kind is not None and all(isinstance(x, Tensor) for x in tensors):
            self._result = functools.partial(Tensor, *kind)
            self._shape, self._name = kind[0], name
            found = rule(self, call, *operands)
        self._values[binding.var] = found or self._held(self._again(call, list(map(self.expression, operands))))

    def _held(self, expression: Any) -> Any:
        if (kind := _static(expression.ty)) is None:
            return expression
        is_readable = isinstance(expression, tvm.ir.GenericConst) and kind[1] in (
            *_FLOATS,
            "float16",
            "bool",
            "int64",
            "int32",
        )
        return Tensor(*kind, plain=expression, array=np.from_dlpack(expression.value) if is_readable else None)

    def _again(self, call: relax.Call, operands: list[Any]) -> Any:
        return self.emit(relax.Call(call.op, operands, call.attrs, call.ty_args))

    def _elementwise(self, call: relax.Call, *operands: Any) -> Tensor | None:
        arrays = [x.array if isinstance(x, Tensor) else None for x in operands]
        if self._name in _FOLDED and all(array is not None for array in arrays):
            return self._result(array=np.asarray(_FOLDED[self._name](*arrays)))
        if self._name in ("add", "multiply") and (folded := self._into_weights(call, operands[0], arrays[1])):
            return folded
        rank, tensors = len(self._shape), [x for x in operands if isinstance(x, Tensor)]
        is_last = any(x.prefers_last and len(x.shape) == rank for x in tensors)
        if is_last and len(tensors) < len(operands) and self._name != "clip":
            return None
        given = [self.last(x, rank) if is_last and isinstance(x, Tensor) else self.expression(x) for x in operands]
        if (
            self._name == "power"
            and arrays[1] is not None
            and arrays[1].size == 1
            and arrays[1].item() in (2, 3)
            and operands[0].shape == self._shape
        ):
            y = functools.reduce(lambda a, b: self.emit(relax.op.multiply(a, b)), given[:1] * int(arrays[1].item()))
        else:
            y = self._again(call, given)
        return self._result(last=y) if is_last else self._result(plain=y)

    def _into_weights(self, call: relax.Call, x: Tensor, array: Array | None) -> Tensor | None:
        if x.convolution is None or array is None or self._readers[call.args[0]] > 1 or x.shape != self._shape:
            return None
        sizes = (1,) * (len(x.shape) - array.ndim) + array.shape
        if array.size != sizes[1] or not np.isfinite(array).all():
            return None
        each = np.broadcast_to(array.ravel().astype(np.float64), x.shape[1])
        return self._result(
            convolution=x.convolution.then(self.label, *((None, each) if self._name == "add" else (each, None)))
        )

    def _batch_norm(self, call: relax.Call, x: Tensor, *weights: Tensor) -> list[Any] | None:
        how = call.attrs
        if how.training or not (how.center and how.scale) or how.axis != 1 or x.dtype not in _FLOATS:
            return None
        if any(w.array is None for w in weights):
            return None
        scale, bias, mean, variance = (np.asarray(w.array, np.float64) for w in weights)
        factor = scale / np.sqrt(variance + how.epsilon)
        if x.convolution is not None and self._readers[call.args[0]] == 1 and np.isfinite(factor).all():
            return [
                self._result(convolution=x.convolution.then(self.label, factor, bias - mean * factor)),
                *weights[2:],
            ]
        y, sizes = (self.last(x), (-1,)) if x.prefers_last else (self.plain(x), (-1, *[1] * (len(x.shape) - 2)))
        for step, array in ((relax.op.subtract, mean), (relax.op.multiply, factor), (relax.op.add, bias)):
            y = self.emit(step(y, self.constant(array.astype(x.dtype).reshape(sizes))))
        return [self._result(last=y) if x.prefers_last else self._result(plain=y), *weights[2:]]

    def _window(self, call: relax.Call, size: Any) -> Window:
        how = call.attrs
        return Window(
            _integers(size), _integers(how.strides), _integers(how.dilation), _integers(how.padding), self._shape[2:]
        )

    def _convolution(self, call: relax.Call, x: Tensor, weights: Any) -> Tensor | None:
        how = call.attrs
        is_usual = how.data_layout == how.out_layout and how.data_layout[:2] == "NC" and how.kernel_layout[:2] == "OI"
        if (
            not is_usual
            or getattr(weights, "array", None) is None
            or x.dtype not in _FLOATS
            or self._result().dtype != x.dtype
        ):
            return None
        window = self._window(call, weights.shape[2:])
        if x.padding is not None:
            x, pads = x.padding
            window = replace(window, pads=tuple(a + b for a, b in zip(window.pads, pads, strict=True)))
        return (
            self._result(convolution=Convolution(x, weights.array, int(how.groups), window, self.label))
            if min(window.pads) >= 0
            else None
        )

    def _pad(self, call: relax.Call, x: Tensor) -> Tensor | None:
        widths = _integers(call.attrs.pad_width)
        if (
            call.attrs.pad_mode != "constant"
            or call.attrs.pad_value
            or any(widths[:4])
            or len(widths) < 6
            or min(widths) < 0
        ):
            return None
        return self._result(padding=(x, widths[4::2] + widths[5::2]))

    def _pool(self, call: relax.Call, x: Tensor) -> Tensor | None:
        how, window = call.attrs, self._window(call, call.attrs.pool_size)
        is_plain = max(window.dilations) == 1 and not how.ceil_mode and max(window.pads) < min(window.size)
        if not is_plain or how.layout != how.out_layout or how.layout[:2] != "NC" or x.dtype not in _FLOATS:
            return None
        if math.prod(window.size) > windows.MOST_TAPS or min(window.pads) < 0:
            return None
        if "max" in self._name:
            return self._result(last=self.kernel(windows.max_pool, [self.last(x)], window))
        return self._result(last=self.kernel(windows.average_pool, [self.last(x)], window, bool(how.count_include_pad)))

    def _reduction(self, call: relax.Call, x: Tensor) -> Tensor | None:
        rank, keeps = len(x.shape), bool(call.attrs.keepdims)
        axes = sorted(axis % rank for axis in _integers(call.attrs.axis or ()))
        if x.prefers_last and axes and (keeps or axes == list(range(2, rank))):
            moved = [to_last(rank).index(axis) for axis in axes]
            y = self.emit(getattr(relax.op, self._name)(self.last(x), moved, keeps))
            return self._result(last=y) if keeps else self._result(plain=y)
        if rank < 2 or axes != [rank - 1] or x.dtype not in _FLOATS:
            return None
        return self._result(
            plain=self.kernel(rows.reduction, [self.plain(x)], self._name, keeps, self.processor.lanes(x.dtype))
        )

    def _softmax(self, call: relax.Call, x: Tensor) -> Tensor | None:
        if len(x.shape) < 2 or call.attrs.axis not in (-1, len(x.shape) - 1) or x.dtype not in _FLOATS:
            return None
        return self._result(plain=self.kernel(rows.softmax, [self.plain(x)], self.processor.lanes(x.dtype)))

    def _log_softmax(self, call: relax.Call, x: Tensor) -> Tensor | None:
        if len(x.shape) < 2 or x.dtype not in _FLOATS:
            return None
        order = sorted(range(len(x.shape)), key=lambda axis: axis == call.attrs.axis % len(x.shape))
        y = self.kernel(rows.log_softmax, [self._permuted(x, order)], self.processor.lanes(x.dtype))
        moved = Tensor(tuple(x.shape[axis] for axis in order), x.dtype, plain=y)
        return self._result(transpose=(moved, np.argsort(order).tolist()))

    def _layer_norm(self, call: relax.Call, x: Tensor, *weights: Any) -> Tensor | None:
        how = call.attrs
        if (
            len(x.shape) < 2
            or _integers(how.axes) not in ((-1,), (len(x.shape) - 1,))
            or not (how.center and how.scale)
        ):
            return None
        if x.dtype not in _FLOATS or any(getattr(w, "shape", None) != x.shape[-1:] for w in weights):
            return None
        operands = list(map(self.plain, (x, *weights)))
        return self._result(
            plain=self.kernel(rows.layer_norm, operands, float(how.epsilon), self.processor.lanes(x.dtype))
        )

    def _matmul(self, call: relax.Call, a: Tensor, b: Any) -> Tensor | None:
        if (
            not isinstance(b, Tensor)
            or min(len(a.shape), len(b.shape)) < 2
            or {a.dtype, b.dtype, self._result().dtype} not in ({"float32"}, {"float64"})
        ):
            return None
        (depth, columns), rank = b.shape[-2:], len(b.shape)
        if b.array is not None and rank == 2:
            tile = self.processor.tile(math.prod(a.shape[:-1]), columns, depth, a.dtype)
            return self._result(
                plain=self.kernel(products.dense, [self.plain(a), self._packed(b, tile)], columns, tile)
            )
        is_transposed = b.transpose is not None and b.transpose[1] == [*range(rank - 2), rank - 1, rank - 2]
        operands = [self.plain(a), self.plain(b.transpose[0] if b.transpose is not None and is_transposed else b)]
        return self._result(
            plain=self.kernel(
                products.matmul, operands, self.processor.tile(a.shape[-2], columns, depth, a.dtype), is_transposed
            )
        )

    def _packed(self, weights: Tensor, tile: Any) -> Any:
        """An unrolled loop uses the same weights at every step."""
        assert weights.array is not None
        if (key := (id(weights), tile.columns)) not in self._values:
            self._values[key] = self.constant(products.packed(weights.array, tile))
        return self._values[key]

    def _permute(self, call: relax.Call, x: Tensor) -> Tensor:
        rank = len(x.shape)
        order = [axis % rank for axis in _integers(call.attrs.axes or reversed(range(rank)))]
        if x.array is not None:
            return self._result(array=x.array.transpose(order))
        if x.transpose is not None:
            x, earlier = x.transpose
            order = [earlier[axis] for axis in order]
        is_from_last = rank > 3 and not x.prefers_last and [order[axis] for axis in to_last(rank)] == list(range(rank))
        return self._result(transpose=(x, order), last=self.plain(x) if is_from_last else None)

    def _reshape(self, call: relax.Call, x: Tensor, *_: Any) -> Tensor | None:
        if x.array is not None:
            return self._result(array=x.array.reshape(self._shape))
        return x if x.shape == self._shape else None

    def _take(self, call: relax.Call, x: Tensor, indices: Any) -> Tensor | None:
        if x.array is None or getattr(indices, "array", None) is None or call.attrs.mode != "wrap":
            return None
        return self._result(array=np.asarray(x.array.take(indices.array, call.attrs.axis, mode="wrap")))

    def _concat(self, call: relax.Call, xs: Any) -> Tensor | None:
        if not isinstance(xs, list) or call.attrs.axis is None or not any(x.prefers_last for x in xs):
            return None
        axis = to_last(len(self._shape)).index(call.attrs.axis % len(self._shape))
        return self._result(last=self.emit(relax.op.concat(list(map(self.last, xs)), axis)))


_RULES: dict[str, Callable[..., Any]] = {
    **{f"nn.conv{rank}d": _Rewriter._convolution for rank in (1, 2, 3)},
    **dict.fromkeys(("nn.max_pool2d", "nn.avg_pool2d"), _Rewriter._pool),
    **dict.fromkeys(("mean", "sum", "max", "min"), _Rewriter._reduction),
    **dict.fromkeys(("reshape", "expand_dims", "squeeze"), _Rewriter._reshape),
    "nn.batch_norm": _Rewriter._batch_norm,
    "nn.pad": _Rewriter._pad,
    "nn.softmax": _Rewriter._softmax,
    "nn.log_softmax": _Rewriter._log_softmax,
    "nn.layer_norm": _Rewriter._layer_norm,
    "matmul": _Rewriter._matmul,
    "permute_dims": _Rewriter._permute,
    "take": _Rewriter._take,
    "concat": _Rewriter._concat,
}
