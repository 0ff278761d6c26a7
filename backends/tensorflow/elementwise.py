"""Elementwise operators: arithmetic, comparisons and activations."""

import functools

import onnx_ir as ir

from convcheck.codegen.spelling import call, literal
from convcheck.graph.model import Value

from .writer import Operator, TensorFlowWriter, constant_list, require

_TEMPLATES = {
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
    "Abs": "tf.abs({})",
    "Exp": "tf.exp({})",
    "Sqrt": "tf.sqrt({})",
    "Tanh": "tf.tanh({})",
    "Sigmoid": "tf.sigmoid({})",
    "Sin": "tf.sin({})",
    "Cos": "tf.cos({})",
    "Floor": "tf.floor({})",
    "Log": "tf.math.log({})",
    "Erf": "tf.math.erf({})",
    "Ceil": "tf.math.ceil({})",
    "Round": "tf.math.round({})",
    "Reciprocal": "tf.math.reciprocal({})",
    "Softplus": "tf.math.softplus({})",
    "Relu": "tf.nn.relu({})",
    "IsNaN": "tf.math.is_nan({})",
}
_DEFAULT_DTYPES = (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.BOOL)


def _fill_template(template: str, writer: TensorFlowWriter, *xs: Value) -> str:
    operands, layout = writer.broadcast(*xs)
    return layout(template.format(*operands))


def _typed_operands(writer: TensorFlowWriter, *xs: Value) -> tuple[list[str], type[str]]:
    """As `writer.broadcast`, but give each number its dtype unless that is TensorFlow's default.

    TensorFlow's functions, unlike its operators, may take a leading number for a float32 or an int32.
    """
    operands, layout = writer.broadcast(*xs)
    typed = []
    for x, text in zip(xs, operands, strict=True):
        is_number = text.startswith("(")
        if is_number and x.dtype and x.dtype not in _DEFAULT_DTYPES:
            text = f"tf.constant({text}, tf.{x.dtype.numpy().name})"
        typed.append(text)
    return typed, layout


def _chain(function: str, writer: TensorFlowWriter, *xs: Value) -> str:
    """Apply a binary function to any number of operands, from left to right."""
    operands, layout = _typed_operands(writer, *xs)
    return layout(functools.reduce(lambda a, b: call(function, a, b), operands))


def where(writer: TensorFlowWriter, *xs: Value) -> str:
    operands, layout = _typed_operands(writer, *xs)
    return layout(call("tf.where", *operands))


def divide(writer: TensorFlowWriter, a: Value, b: Value) -> str:
    if a.dtype is not None and a.dtype.is_integer():
        return _chain("tf.truncatediv", writer, a, b)
    return _fill_template("{} / {}", writer, a, b)


def power(writer: TensorFlowWriter, x: Value, exponent: Value) -> str:
    require(x.dtype == exponent.dtype, "Pow with a base and an exponent of different types")
    return _fill_template("{} ** {}", writer, x, exponent)


def cast(writer: TensorFlowWriter, x: Value, *, to: int) -> str:
    return _fill_template(f"tf.cast({{}}, tf.{ir.DataType(to).numpy().name})", writer, x)


def clip(writer: TensorFlowWriter, x: Value, min: Value | None = None, max: Value | None = None) -> str:
    low = None if min is None else constant_list(min)[0]
    high = None if max is None else constant_list(max)[0]
    if (low, high) == (0, 6):
        return _fill_template("tf.nn.relu6({})", writer, x)
    template = "{}"
    if low is not None:
        template = f"tf.maximum({template}, {literal(low)})"
    if high is not None:
        template = f"tf.minimum({template}, {literal(high)})"
    return _fill_template(template, writer, x)


def hard_sigmoid(writer: TensorFlowWriter, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> str:
    return _fill_template(f"tf.clip_by_value({{}} * {literal(alpha)} + {literal(beta)}, 0.0, 1.0)", writer, x)


def leaky_relu(writer: TensorFlowWriter, x: Value, *, alpha: float = 0.01) -> str:
    return _fill_template(call("tf.nn.leaky_relu", "{}", alpha=alpha), writer, x)


def gelu(writer: TensorFlowWriter, x: Value, *, approximate: str = "none") -> str:
    return _fill_template(call("tf.nn.gelu", "{}", approximate=approximate == "tanh" or None), writer, x)


def dropout(writer: TensorFlowWriter, x: Value, ratio: Value | None = None, training: Value | None = None) -> str:
    require(not any(constant_list(training)), "Dropout in training mode")
    return _fill_template("{}", writer, x)


OPERATORS: dict[str, Operator] = {
    **{name: functools.partial(_fill_template, template) for name, template in _TEMPLATES.items()},
    "Max": functools.partial(_chain, "tf.maximum"),
    "Min": functools.partial(_chain, "tf.minimum"),
    "Sum": functools.partial(_chain, "tf.add"),
    "Where": where,
    "Div": divide,
    "Pow": power,
    "Cast": cast,
    "Clip": clip,
    "HardSigmoid": hard_sigmoid,
    "LeakyRelu": leaky_relu,
    "Gelu": gelu,
    "Dropout": dropout,
}
