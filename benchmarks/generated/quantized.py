"""Layers in int8, as Q/DQ pairs and as the integer kernels that runtimes make of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from convcheck import evaluators
from convcheck.tensors import Array

from .writer import Block, Form, Random, Writer, along_channels, pick, weights

_LARGEST_WEIGHT = 63
"""Weights have 7 bits, because ONNX Runtime saturates sums of 8-bit products on some CPUs."""


@dataclass(frozen=True)
class _Grid:
    scale: np.float32
    zero: np.uint8

    @classmethod
    def covering(cls, values: Array) -> "_Grid":
        low, high = min(values.min(), 0), max(values.max(), 0)
        scale = np.float32((high - low) / 255)
        return cls(scale, np.uint8(np.round(-low / scale)))

    def round_trip(self, w: Writer, v: str, signed: bool = False) -> str:
        zero = np.int8(int(self.zero) - 128) if signed else self.zero
        return w("DequantizeLinear", w("QuantizeLinear", v, self.scale, zero), self.scale, zero)


def quantized_layer(random: Random, x: Array) -> Block | None:
    is_conv = x.ndim == 4
    filters = pick(random, 8, 16, 32)
    shape = (filters, x.shape[1], 3, 3) if is_conv else (x.shape[-1], filters)
    exact = weights(random, shape, np.prod(shape) // filters, x)
    axis = 0 if is_conv else 1
    largest = np.abs(exact).max(tuple(other for other in range(exact.ndim) if other != axis), keepdims=True)
    steps = np.round(exact / largest * _LARGEST_WEIGHT).astype(np.int8)
    scales = largest.ravel() / np.float32(_LARGEST_WEIGHT)
    zeros = np.zeros(filters, np.int8)
    bias = random.normal(0, 0.3, filters)
    attributes: dict[str, Any] = {"pads": [1] * 4} if is_conv else {}
    before = _Grid.covering(x)
    bias_scales = before.scale * scales
    bias_steps = np.round(bias / bias_scales).astype(np.int32)

    def per_filter(values: Array) -> Array:
        return along_channels(values, x) if is_conv else values

    def layer(w: Writer, v: str, weight: Any, added: Any) -> str:
        return w("Conv", v, weight, added, **attributes) if is_conv else w("Add", w("MatMul", v, weight), added)

    calibration = Writer()
    calibrating = calibration.graph(x.shape, layer(calibration, "x", exact, bias))
    after = _Grid.covering(evaluators.first().build(calibrating).run({"x": x})["y"])

    def in_pairs(w: Writer, v: str, added: Any = bias, signed: bool = False) -> str:
        weight = w("DequantizeLinear", steps, scales, zeros, axis=axis)
        return after.round_trip(w, layer(w, before.round_trip(w, v, signed), weight, added), signed)

    def float_weights(w: Writer, v: str) -> str:
        # Of one layer between two quantizers, ONNX Runtime would quantize the weights again, to 8 bits that saturate.
        data = before.round_trip(w, v)
        parts = [layer(w, data, share * steps * largest / _LARGEST_WEIGHT, share * bias) for share in (0.25, 0.75)]
        return after.round_trip(w, w("Add", *parts))

    def integer_sums(w: Writer, v: str) -> str:
        quantized = w("QuantizeLinear", v, before.scale, before.zero)
        sums = w("ConvInteger" if is_conv else "MatMulInteger", quantized, steps, before.zero, **attributes)
        scaled = w("Mul", w("Cast", w("Add", sums, per_filter(bias_steps)), to=1), per_filter(bias_scales))
        return after.round_trip(w, scaled)

    def one_kernel(w: Writer, v: str) -> str:
        data = (w("QuantizeLinear", v, before.scale, before.zero), before.scale, before.zero)
        result = w("QLinearConv", *data, steps, scales, zeros, after.scale, after.zero, bias_steps, **attributes)
        return w("DequantizeLinear", result, after.scale, after.zero)

    forms: dict[str, Form] = {
        "plain": in_pairs,
        "signed": lambda w, v: in_pairs(w, v, signed=True),
        "int32 bias": lambda w, v: in_pairs(w, v, w("DequantizeLinear", bias_steps, bias_scales, axis=0)),
        "float weights, in two parts": float_weights,
        "integer sums": integer_sums,
    }
    if is_conv:
        forms["QLinearConv"] = one_kernel
    return Block("int8 Conv" if is_conv else "int8 MatMul", forms)
