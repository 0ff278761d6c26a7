"""Small float models, and their ports by ONNX Runtime's quantizers."""

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer

from support import graphs

UNSIGNED = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
STATIC = {
    "qdq": {"per_channel": True, "reduce_range": True},
    "qdq-unsigned": UNSIGNED,
    "qoperator": {"quant_format": quantization.QuantFormat.QOperator, **UNSIGNED},
    "16-bit": {"activation_type": quantization.QuantType.QUInt16},
}
FORMS = (*STATIC, "dynamic", "8-bit-weights", "4-bit-weights", "4-bit-qdq")
_NETWORK = """(float[N, 3, 6, 6] x) => (float[N, 10] y) {{
    a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  ra = Clip(a, zero, six)
    b = Conv <pads = {pads}> (ra, w2, b2)  sum = Add(b, ra)  rb = {activation}(sum)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (rb)  flat = Flatten(pooled)
    c = MatMul(flat, w3)  cb = Add(c, b3)  rc = Relu(cb)  y = MatMul(rc, w4) }}"""
FIRST, SECOND, THIRD, LAST = "n0", "n2", "n7", "n10"


def network(pads="[1, 1, 1, 1]", activation="Relu", opset=18, **changes):
    """`changes` has a function for each weight that is to be another."""
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "b2": (8,), "w3": (72, 32), "b3": (32,)}
    weights = {name: graphs.normal(*shape, seed=seed) / 4 for seed, (name, shape) in enumerate(shapes.items())}
    weights |= {"w1": 2 * weights["w1"], "w4": graphs.normal(32, 10) / 4, "zero": np.float32(0), "six": np.float32(6)}
    weights |= {name: np.float32(change(weights[name])) for name, change in changes.items()}
    return graphs.model(_NETWORK.format(pads=pads, activation=activation), opset=opset, **weights)


def batches(count=4, seed=100):
    return [{"x": graphs.normal(8, 3, 6, 6, seed=seed + number)} for number in range(count)]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.remaining = iter(samples)

    def get_next(self):
        return next(self.remaining, None)


def quantized(model, form, path=None, ranges=None, samples=None, **settings):
    """`ranges` replaces those that calibration finds for some tensors."""
    path = path or f"{form}.onnx"
    onnx.save(model, "unquantized.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic("unquantized.onnx", path, **{"weight_type": UNSIGNED["weight_type"]} | settings)
    elif form in FORMS[len(STATIC) :]:
        kind = quantization.QuantFormat.QDQ if form.endswith("qdq") else quantization.QuantFormat.QOperator
        config = matmul_nbits_quantizer.DefaultWeightOnlyQuantConfig(
            16, bits=int(form[0]), quant_format=kind, **settings
        )
        quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer("unquantized.onnx", int(form[0]), algo_config=config)
        quantizer.process()
        onnx.save(quantizer.model.model, path)
    else:
        limits = {
            name: [{"rmin": np.float32(low), "rmax": np.float32(high)}] for name, (low, high) in (ranges or {}).items()
        }
        reader = _Reader(samples or batches(16, seed=0))
        options = {"TensorQuantOverrides": limits}
        quantization.quantize_static(
            "unquantized.onnx", path, reader, extra_options=options, **STATIC.get(form, {}) | settings
        )
    return path


def edited(path, name, change):
    """Change one constant of a file, in place."""
    model = onnx.load(path)
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    array = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(array.copy())).astype(array.dtype), name))
    return graphs.saved(model, path)
