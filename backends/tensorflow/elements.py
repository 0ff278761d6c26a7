"""Arithmetic, activations, products, reductions and normalizations."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from convcheck.codegen.spelling import call, literal
from convcheck.graph.model import Value, constant

from .writer import Last, Operator, TensorFlowWriter, known, require, shape, to_last

_FORMS = {
    "Add": "{} + {}",
    "Sub": "{} - {}",
    "Mul": "{} * {}",
    "Neg": "-{}",
    "Identity": "{}",
    "Less": "{} < {}",
    "Greater": "{} > {}",
    "LessOrEqual": "{} <= {}",
    "GreaterOrEqual": "{} >= {}",
    "And": "{} & {}",
    "Or": "{} | {}",
    "Not": "~{}",
    "Equal": "{} == {}",
    **{name: f"tf.{name.lower()}({{}})" for name in ("Abs", "Exp", "Sqrt", "Tanh", "Sigmoid", "Sin", "Cos", "Floor")},
    **{name: f"tf.math.{name.lower()}({{}})" for name in ("Log", "Erf", "Ceil", "Round", "Reciprocal", "Softplus")},
    "Relu": "tf.nn.relu({})",
    "IsNaN": "tf.math.is_nan({})",
}


def _form(form: str, write: TensorFlowWriter, *xs: Value) -> str:
    operands, kind = write.broadcast(*xs)
    return kind(form.format(*operands))


def _typed(write: TensorFlowWriter, *xs: Value) -> tuple[list[str], type[str]]:
    """TensorFlow's functions, unlike its operators, may take a leading number for a float32 or an int32."""
    operands, kind = write.broadcast(*xs)
    plain = (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.BOOL)
    return [
        f"tf.constant({text}, tf.{x.dtype.numpy().name})"
        if text[0] == "(" and x.dtype and x.dtype not in plain
        else text
        for x, text in zip(xs, operands, strict=True)
    ], kind


def _folding(function: str, write: TensorFlowWriter, *xs: Value) -> str:
    operands, kind = _typed(write, *xs)
    return kind(functools.reduce(lambda a, b: call(function, a, b), operands))


def where(write: TensorFlowWriter, *xs: Value) -> str:
    operands, kind = _typed(write, *xs)
    return kind(call("tf.where", *operands))


def divide(write: TensorFlowWriter, a: Value, b: Value) -> str:
    is_whole = a.dtype is not None and a.dtype.is_integer()
    return _folding("tf.truncatediv", write, a, b) if is_whole else _form("{} / {}", write, a, b)


def power(write: TensorFlowWriter, x: Value, exponent: Value) -> str:
    require(x.dtype == exponent.dtype, "a power of two types")
    return _form("{} ** {}", write, x, exponent)


def cast(write: TensorFlowWriter, x: Value, *, to: int) -> str:
    return _form(f"tf.cast({{}}, tf.{ir.DataType(to).numpy().name})", write, x)


def clip(write: TensorFlowWriter, x: Value, min: Value | None = None, max: Value | None = None) -> str:
    form, bounds = "{}", [known(bound)[0] if bound is not None else None for bound in (min, max)]
    for function, bound in zip(("maximum", "minimum"), bounds, strict=True):
        form = form if bound is None else f"tf.{function}({form}, {literal(bound)})"
    return _form("tf.nn.relu6({})" if bounds == [0, 6] else form, write, x)


def hard_sigmoid(write: TensorFlowWriter, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> str:
    return _form(f"tf.clip_by_value({{}} * {literal(alpha)} + {literal(beta)}, 0.0, 1.0)", write, x)


def leaky_relu(write: TensorFlowWriter, x: Value, *, alpha: float = 0.01) -> str:
    return _form(call("tf.nn.leaky_relu", "{}", alpha=alpha), write, x)


def gelu(write: TensorFlowWriter, x: Value, *, approximate: str = "none") -> str:
    return _form(call("tf.nn.gelu", "{}", approximate=approximate == "tanh" or None), write, x)


def dropout(write: TensorFlowWriter, x: Value, ratio: Value | None = None, training: Value | None = None) -> str:
    require(not any(known(training)), "Dropout in training mode")
    return _form("{}", write, x)


def softmax(function: str, write: TensorFlowWriter, x: Value, *, axis: int | None = None) -> str:
    rank, is_old = len(shape(x)), write.graph.opset_imports[""] < 13
    axis = (1 if is_old else -1) if axis is None else axis
    require(not is_old or axis % rank == rank - 1, "a softmax over several axes")
    return call(function, write.text(x), axis=None if axis % rank == rank - 1 else axis)


def _product(write: TensorFlowWriter, a: Value, b: Value, flips_a: bool, flips_b: bool) -> str:
    require(min(len(shape(a)), len(shape(b))) > 1, "a product with a vector")
    if not flips_a and not flips_b:
        return f"{write.text(a)} @ {write.text(b)}"
    return call("tf.matmul", write.text(a), write.text(b), transpose_a=flips_a or None, transpose_b=flips_b or None)


def matmul(write: TensorFlowWriter, a: Value, b: Value) -> str:
    return _product(write, a, b, False, False)


def gemm(
    write: TensorFlowWriter,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    product = _product(write, a, b, bool(transA), bool(transB)) + f" * {literal(alpha)}" * (alpha != 1)
    return product if c is None else f"{product} + {write.text(c)}" + f" * {literal(beta)}" * (beta != 1)


def einsum(write: TensorFlowWriter, *xs: Value, equation: str) -> str:
    return call("tf.einsum", literal(equation.replace(" ", "")), *map(write.text, xs))


def reduce(
    function: str,
    write: TensorFlowWriter,
    x: Value,
    axes: Value | Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> str:
    rank = len(shape(x))
    chosen = sorted({axis % rank for axis in known(axes)}) or list(range(0 if noop_with_empty_axes else rank))
    if x in write.lasts and (keepdims or chosen == list(range(2, rank))):
        moved = [to_last(rank).index(axis) for axis in chosen]
        return (Last if keepdims else str)(call(function, write.last(x), axis=moved, keepdims=bool(keepdims) or None))
    return call(function, write.text(x), axis=chosen, keepdims=bool(keepdims) or None)


def global_pool(function: str, write: TensorFlowWriter, x: Value) -> str:
    return reduce(function, write, x, range(2, len(shape(x))))


def arg_max(write: TensorFlowWriter, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> str:
    require(not select_last_index, "select_last_index")
    return f"tf.reshape(tf.argmax({write.text(x)}, {axis}), {list(shape(write.result))})"


def cum_sum(write: TensorFlowWriter, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> str:
    return call(
        "tf.cumsum",
        write.text(x),
        axis=known(axis)[0],
        exclusive=bool(exclusive) or None,
        reverse=bool(reverse) or None,
    )


def batch_norm(
    write: TensorFlowWriter,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> str:
    require(not training_mode and x.dtype == scale.dtype == mean.dtype, "this form of BatchNormalization")
    statistics = (
        write.arranged(v, "fixed", lambda array: array, is_fixed=True) if constant(v) is not None else write.text(v)
        for v in (mean, variance)
    )
    is_map = len(shape(x)) > 2
    arguments = [write.last(x) if is_map else write.text(x), *statistics, write.text(bias), write.text(scale)]
    return (Last if is_map else str)(call("tf.nn.batch_normalization", *arguments, literal(epsilon)))


def layer_norm(
    write: TensorFlowWriter,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> str:
    require(x.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE), "LayerNormalization in half precision")
    axes = list(range(axis % len(shape(x)) - len(shape(x)), 0))
    moments = call("tf.nn.moments", write.text(x), literal(axes), keepdims=True)
    mean, variance = write.body.unpack(moments, ["mean", "variance"], is_all=True)
    # tf.nn.batch_normalization scales before it subtracts the mean, which loses digits where that is large.
    scaled = f"({write.text(x)} - {mean}) * tf.math.rsqrt({variance} + {literal(epsilon)}) * {write.text(scale)}"
    return scaled if bias is None else f"{scaled} + {write.text(bias)}"


OPERATORS: dict[str, Operator] = {
    **{name: functools.partial(_form, form) for name, form in _FORMS.items()},
    **{
        name: functools.partial(_folding, f"tf.{f}")
        for name, f in (("Max", "maximum"), ("Min", "minimum"), ("Sum", "add"))
    },
    **{
        f"Reduce{name}": functools.partial(reduce, f"tf.reduce_{name.lower()}")
        for name in ("Mean", "Sum", "Max", "Min", "Prod")
    },
    "GlobalAveragePool": functools.partial(global_pool, "tf.reduce_mean"),
    "GlobalMaxPool": functools.partial(global_pool, "tf.reduce_max"),
    "Softmax": functools.partial(softmax, "tf.nn.softmax"),
    "LogSoftmax": functools.partial(softmax, "tf.nn.log_softmax"),
    "Where": where,
    "Div": divide,
    "Pow": power,
    "Cast": cast,
    "Clip": clip,
    "HardSigmoid": hard_sigmoid,
    "LeakyRelu": leaky_relu,
    "Gelu": gelu,
    "Dropout": dropout,
    "MatMul": matmul,
    "Gemm": gemm,
    "Einsum": einsum,
    "ArgMax": arg_max,
    "CumSum": cum_sum,
    "BatchNormalization": batch_norm,
    "LayerNormalization": layer_norm,
}
