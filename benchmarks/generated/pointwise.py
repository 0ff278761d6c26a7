"""Activations and normalizations, with their decompositions."""

import math

from convcheck.tensors import Array

from .writer import Block, Form, Random, Writer, along_channels, pick


def _softplus(w: Writer, v: str) -> str:
    return w("Add", w("Relu", v), w("Log", w("Add", w("Exp", w("Neg", w("Abs", v))), 1.0)))


def _elu(w: Writer, v: str, alpha: float) -> str:
    return w("Where", w("Greater", v, 0.0), v, w("Mul", w("Sub", w("Exp", w("Min", v, 0.0)), 1.0), alpha))


def _hard_sigmoid(w: Writer, v: str) -> str:
    return w("Div", w("Clip", w("Add", v, 3.0), 0.0, 6.0), 6.0)


def _tanh_gelu(w: Writer, v: str) -> str:
    inner = w("Mul", w("Add", v, w("Mul", w("Pow", v, 3.0), 0.044715)), 2 * math.sqrt(2 / math.pi))
    return w("Mul", v, w("Sigmoid", inner))


_ACTIVATIONS: dict[str, tuple[Form, Form]] = {
    "Relu": (lambda w, v: w("Relu", v), lambda w, v: w("Mul", w("Add", v, w("Abs", v)), 0.5)),
    "Clip": (lambda w, v: w("Clip", v, 0.0, 1.5), lambda w, v: w("Min", w("Relu", v), 1.5)),
    "LeakyRelu": (lambda w, v: w("LeakyRelu", v, alpha=0.1), lambda w, v: w("Max", v, w("Mul", v, 0.1))),
    "PRelu": (lambda w, v: w("PRelu", v, [0.2]), lambda w, v: w("Add", w("Mul", w("Relu", v), 0.8), w("Mul", v, 0.2))),
    "Sigmoid": (lambda w, v: w("Sigmoid", v), lambda w, v: w("Add", w("Mul", w("Tanh", w("Mul", v, 0.5)), 0.5), 0.5)),
    "Tanh": (lambda w, v: w("Tanh", v), lambda w, v: w("Sub", w("Mul", w("Sigmoid", w("Add", v, v)), 2.0), 1.0)),
    "Gelu": (
        lambda w, v: w("Gelu", v),
        lambda w, v: w("Mul", w("Mul", v, 0.5), w("Add", w("Erf", w("Div", v, math.sqrt(2))), 1.0)),
    ),
    "tanh Gelu": (lambda w, v: w("Gelu", v, approximate="tanh"), _tanh_gelu),
    "SiLU": (
        lambda w, v: w("Mul", v, w("Sigmoid", v)),
        lambda w, v: w("Mul", v, w("Exp", w("Neg", w("Softplus", w("Neg", v))))),
    ),
    "Softplus": (lambda w, v: w("Softplus", v), _softplus),
    "Mish": (lambda w, v: w("Mish", v), lambda w, v: w("Mul", v, w("Tanh", _softplus(w, v)))),
    "Elu": (lambda w, v: w("Elu", v, alpha=0.7), lambda w, v: _elu(w, v, 0.7)),
    "Selu": (lambda w, v: w("Selu", v), lambda w, v: w("Mul", _elu(w, v, 1.6732632), 1.0507010)),
    "Celu": (lambda w, v: w("Celu", v, alpha=2.0), lambda w, v: w("Mul", w("Elu", w("Mul", v, 0.5)), 2.0)),
    "HardSigmoid": (lambda w, v: w("HardSigmoid", v, alpha=1 / 6), _hard_sigmoid),
    "HardSwish": (lambda w, v: w("HardSwish", v), lambda w, v: w("Mul", v, _hard_sigmoid(w, v))),
    "Softsign": (lambda w, v: w("Softsign", v), lambda w, v: w("Mul", v, w("Reciprocal", w("Add", w("Abs", v), 1.0)))),
    "Sin": (
        lambda w, v: w("Sin", v),
        lambda w, v: w("Mul", w("Mul", w("Sin", w("Mul", v, 0.5)), w("Cos", w("Mul", v, 0.5))), 2.0),
    ),
    "Atan": (lambda w, v: w("Atan", v), lambda w, v: w("Mul", w("Sign", v), w("Atan", w("Abs", v)))),
    "Asinh": (lambda w, v: w("Asinh", v), lambda w, v: w("Neg", w("Asinh", w("Neg", v)))),
    "Pow": (
        lambda w, v: w("Pow", w("Add", w("Abs", v), 0.5), 0.7),
        lambda w, v: w("Exp", w("Mul", w("Log", w("Add", w("Abs", v), 0.5)), 0.7)),
    ),
}


def activation(random: Random, x: Array) -> Block | None:
    name = pick(random, *_ACTIVATIONS)
    plain, decomposed = _ACTIVATIONS[name]
    return Block(name, {"plain": plain, "decomposed": decomposed})


def softmax(random: Random, x: Array) -> Block | None:
    if not 4 <= x.shape[-1] <= 256:
        return None
    gain = pick(random, 1, 3, 10) / float(x.std())

    def shifted(w: Writer, v: str) -> str:
        logits = w("Mul", v, gain)
        return w("Sub", logits, w("ReduceMax", logits, [-1]))

    def by_parts(w: Writer, v: str) -> str:
        shares = w("Exp", shifted(w, v))
        return w("Mul", shares, w("Reciprocal", w("ReduceSum", shares, [-1])))

    def logarithms(w: Writer, v: str) -> str:
        logits = w("Mul", v, gain)
        return w("Sub", logits, w("ReduceLogSumExp", logits, [-1]))

    if random.random() < 0.3:
        forms: dict[str, Form] = {"plain": lambda w, v: w("LogSoftmax", w("Mul", v, gain)), "by logsumexp": logarithms}
        return Block("LogSoftmax", forms)
    forms = {
        "plain": lambda w, v: w("Softmax", w("Mul", v, gain)),
        "by parts": by_parts,
        "exp of log": lambda w, v: w("Exp", logarithms(w, v)),
    }
    return Block("Softmax", forms)


def standardization(random: Random, x: Array) -> Block | None:
    """Subtract each channel's mean and divide by its deviation, as preprocessing does."""
    axes = (0, *range(2, x.ndim))
    mean = along_channels(x.mean(axes), x)
    deviation = along_channels(x.std(axes) + x.std() / 2, x)
    forms: dict[str, Form] = {
        "plain": lambda w, v: w("Div", w("Sub", v, mean), deviation),
        "folded": lambda w, v: w("Add", w("Mul", v, 1 / deviation), -mean / deviation),
    }
    return Block("standardization", forms)


def normalization(random: Random, x: Array) -> Block | None:
    groups = {"LayerNormalization": x[0].size // x.shape[-1], "RMS": x[0].size // x.shape[-1]}
    if x.ndim > 2:
        groups["InstanceNormalization"] = x.shape[1]
    if x.ndim > 2 and x.shape[1] % 2 == 0:
        groups["GroupNormalization"] = 2
    operator = pick(random, *groups)
    if x[0].size // groups[operator] < 8:
        return None
    is_per_channel = operator in ("InstanceNormalization", "GroupNormalization")
    scale, bias = random.normal([[1], [0]], 0.25, (2, x.shape[1 if is_per_channel else -1]))
    epsilon = pick(random, 1e-5, 1e-3)

    def affine(w: Writer, rows: str) -> str:
        factors = [along_channels(values, x) if is_per_channel else values for values in (scale, bias)]
        return w("Add", w("Mul", w("Reshape", rows, list(x.shape)), factors[0]), factors[1])

    def rows_of(w: Writer, v: str) -> str:
        return w("Reshape", v, [len(x), groups[operator], -1])

    def mean_square(w: Writer, rows: str) -> str:
        return w("ReduceMean", w("Mul", rows, rows), [-1])

    def by_rms(w: Writer, rows: str) -> str:
        return affine(w, w("Div", rows, w("Sqrt", w("Add", mean_square(w, rows), epsilon))))

    def in_two_passes(w: Writer, v: str) -> str:
        rows = rows_of(w, v)
        return by_rms(w, w("Sub", rows, w("ReduceMean", rows, [-1])))

    def as_scale_and_shift(w: Writer, v: str) -> str:
        rows = rows_of(w, v)
        mean = w("ReduceMean", rows, [-1])
        factor = w("Pow", w("Add", mean_square(w, w("Sub", rows, mean)), epsilon), -0.5)
        return affine(w, w("Sub", w("Mul", rows, factor), w("Mul", mean, factor)))

    def by_norm(w: Writer, v: str) -> str:
        rows = rows_of(w, v)
        rms = w("Mul", w("ReduceL2", rows, [-1]), x.shape[-1] ** -0.5)
        return affine(w, w("Mul", rows, w("Pow", w("Add", w("Mul", rms, rms), epsilon), -0.5)))

    if operator == "RMS":
        return Block("RMS normalization", {"plain": lambda w, v: by_rms(w, rows_of(w, v)), "by a norm": by_norm})
    attributes = {"num_groups": 2} if operator == "GroupNormalization" else {}
    forms: dict[str, Form] = {
        "plain": lambda w, v: w(operator, v, scale, bias, epsilon=epsilon, **attributes),
        "in two passes": in_two_passes,
        "as a scale and a shift": as_scale_and_shift,
    }
    return Block(operator, forms)


def gate(random: Random, x: Array) -> Block | None:
    """Mix a tensor with its mirror image, by a gate that it sets itself."""
    width = x.shape[-1]

    def parts(w: Writer, v: str) -> tuple[str, str]:
        return w("Sigmoid", v), w.slice(v, -1, width - 1, -width - 1, -1)

    def plain(w: Writer, v: str) -> str:
        share, mirrored = parts(w, v)
        return w("Add", w("Mul", share, v), w("Mul", w("Sub", 1.0, share), mirrored))

    def factored(w: Writer, v: str) -> str:
        share, mirrored = parts(w, v)
        return w("Add", mirrored, w("Mul", share, w("Sub", v, mirrored)))

    return Block("gate", {"plain": plain, "factored": factored})
