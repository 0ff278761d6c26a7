"""What TensorRT's ONNX parser takes, after the operator matrix that NVIDIA publishes for version 10.15.

The table errs towards the host: a node that TensorRT might take in some builds only is declined.
"""

from collections.abc import Callable

import onnx_ir as ir

from convcheck.graph.model import Node, attribute, bodies, constant, is_used

_T = ir.DataType
_FLOATS = frozenset({_T.FLOAT, _T.FLOAT16, _T.BFLOAT16})
_NUMBERS = _FLOATS | {_T.INT32, _T.INT64}
_ANY = _NUMBERS | {_T.BOOL}
_QUANTIZED = frozenset({_T.INT8, _T.INT4, _T.FLOAT8E4M3FN, _T.FLOAT4E2M1})
NEWEST_OPSET = 24
_LARGEST_K = 3839

# The types that each operator takes for its data.
_TYPES: dict[str, frozenset[ir.DataType]] = {
    name: types
    for types, names in [
        (
            _FLOATS,
            "Acos Acosh Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Ceil Celu Clip Conv "
            "ConvTranspose Cos Cosh CumSum Dropout Einsum Elu Erf Exp Floor GRU Gelu Gemm GlobalAveragePool "
            "GlobalLpPool GlobalMaxPool GroupNormalization HardSigmoid HardSwish Hardmax InstanceNormalization "
            "IsInf LRN LSTM LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LpPool MatMul MaxPool "
            "MeanVarianceNormalization PRelu QuantizeLinear RMSNormalization RNN Reciprocal Resize "
            "RotaryEmbedding Round Scan Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh "
            "ThresholdedRelu Upsample",
        ),
        (_FLOATS - {_T.BFLOAT16}, "DeformConv GridSample Mish NonMaxSuppression NonZero RoiAlign"),
        (
            _NUMBERS,
            "Abs Add ArgMax ArgMin DepthToSpace Div Equal Greater GreaterOrEqual IsNaN Less LessOrEqual Max Mean "
            "Min Mod Mul Neg Pad Pow Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean "
            "ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Scatter ScatterElements ScatterND Shrink Sign "
            "SpaceToDepth Sub Sum TopK",
        ),
        (
            _ANY,
            "Concat Constant ConstantOfShape Expand EyeLike Flatten Gather GatherElements GatherND Identity If "
            "Loop OneHot Reshape ReverseSequence Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze "
            "Where",
        ),
        (_ANY | {_T.UINT8}, "Cast CastLike"),
        (frozenset({_T.BOOL}), "And Not Or Xor"),
        (frozenset({_T.FLOAT}), "STFT"),
        (_QUANTIZED, "DequantizeLinear"),
    ]
    for name in names.split()
}

_Restriction = Callable[[Node], str | None]


def _only(name: str, *allowed: object) -> _Restriction:
    """The first allowed value is the attribute's default."""
    return lambda node: (
        None if (value := attribute(node, name, allowed[0])) in allowed else f"TensorRT does not take {name}={value}"
    )


def _constant_input(position: int, name: str) -> _Restriction:
    def check(node: Node) -> str | None:
        value = node.inputs[position] if position < len(node.inputs) else None
        return f"TensorRT needs a constant {name}" if value is not None and value.const_value is None else None

    return check


def _rank(*ranks: int) -> _Restriction:
    def check(node: Node) -> str | None:
        x = node.inputs[0]
        fits = x is not None and x.shape is not None and len(x.shape) in ranks
        return None if fits else f"TensorRT needs an input of rank {' or '.join(map(str, ranks))}"

    return check


def _first_output_only(node: Node) -> str | None:
    return "TensorRT gives only its first output" if any(map(is_used, node.outputs[1:])) else None


def _no_dilation(node: Node) -> str | None:
    return "TensorRT does not dilate pooling" if set(attribute(node, "dilations", [1])) != {1} else None


def _zero_at(position: int, what: str) -> _Restriction:
    def check(node: Node) -> str | None:
        value = node.inputs[position] if position < len(node.inputs) else None
        known = constant(value)
        is_zero = value is None or (known is not None and not known.any())
        return None if is_zero else f"TensorRT needs {what} to be a constant zero"

    return check


def _small_k(node: Node) -> str | None:
    k = attribute(node, "k") if len(node.inputs) == 1 else constant(node.inputs[1])
    return None if k is not None and k <= _LARGEST_K else f"TensorRT needs a constant k up to {_LARGEST_K}"


def _same_activations(node: Node) -> str | None:
    names = list(attribute(node, "activations", []))
    half = len(names) // 2
    differ = attribute(node, "direction") == "bidirectional" and names[:half] != names[half:]
    return "TensorRT needs the same activations in both directions" if differ else None


def _no_cache(node: Node) -> str | None:
    return "TensorRT takes no key and value cache" if any(value is not None for value in node.inputs[4:]) else None


def _symmetric_pads(node: Node) -> str | None:
    pads = list(attribute(node, "pads", []))
    return "TensorRT needs equal pads on both sides" if pads[: len(pads) // 2] != pads[len(pads) // 2 :] else None


_RESTRICTIONS: dict[str, list[_Restriction]] = {
    "Attention": [_rank(4), _no_cache, _first_output_only, _only("softcap", 0), _only("qk_matmul_output_mode", 0)],
    "AveragePool": [_rank(4, 5), _no_dilation],
    "BatchNormalization": [_only("training_mode", 0)],
    "CumSum": [_constant_input(1, "axis")],
    "DeformConv": [_rank(3, 4), _symmetric_pads],
    "DequantizeLinear": [_zero_at(2, "the zero point")],
    "Dropout": [_zero_at(2, "training_mode")],
    "GRU": [_same_activations],
    "GridSample": [_rank(4)],
    "LSTM": [_same_activations, _only("input_forget", 0), _only("layout", 0)],
    "LayerNormalization": [_first_output_only],
    "LpPool": [_no_dilation],
    "MaxPool": [_rank(4, 5), _no_dilation, _first_output_only],
    "OneHot": [_constant_input(1, "depth")],
    "QuantizeLinear": [_zero_at(2, "the zero point")],
    "RNN": [_same_activations],
    "Resize": [
        _only("mode", "nearest", "linear"),
        _only("antialias", 0),
        _only("keep_aspect_ratio_policy", "stretch"),
        _only(
            "coordinate_transformation_mode",
            *("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners"),
        ),
    ],
    "STFT": [_constant_input(1, "frame_step"), _constant_input(2, "window")],
    "ScatterND": [_only("reduction", "none")],
    "Squeeze": [_constant_input(1, "axes")],
    "TopK": [_only("sorted", 1), _small_k],
    "Unsqueeze": [_constant_input(1, "axes")],
    **{name: [_constant_input(1, "axes")] for name in _TYPES if name.startswith("Reduce")},
}


def declines(node: Node) -> str | None:
    if node.domain or node.op_type not in _TYPES:
        return "TensorRT has no such operator"
    top = node.graph.opset_imports.get("") if node.graph is not None else None
    if top is not None and top > NEWEST_OPSET:
        return f"TensorRT reads opsets up to {NEWEST_OPSET}, and the graph has {top}"
    reasons = (check(node) for check in [_wrong_type, *_RESTRICTIONS.get(node.op_type, [])])
    inner = (declines(child) for body in bodies(node) for child in body)
    return next(filter(None, reasons), None) or next(filter(None, inner), None)


def _wrong_type(node: Node) -> str | None:
    data = node.inputs[1:2] if node.op_type == "Where" else node.inputs[:1]
    for value in data:
        if value is not None and value.dtype is not None and value.dtype not in _TYPES[node.op_type]:
            return f"TensorRT does not take {value.dtype.name} here"
    # TensorRT would compute float64 in float32, and say so only in its log.
    results = _QUANTIZED if node.op_type == "QuantizeLinear" else _ANY | _TYPES[node.op_type]
    for value in node.outputs:
        if value.dtype is not None and value.dtype not in results:
            return f"TensorRT does not give {value.dtype.name} here"
    return None
