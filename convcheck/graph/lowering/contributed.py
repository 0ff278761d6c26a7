"""Function bodies for the quantized operators that ONNX Runtime's quantizer adds to ONNX's own."""

import onnx

from convcheck.graph.model import Node, attribute

_DOMAIN = "com.microsoft"
# Each is its float operator between DequantizeLinear and QuantizeLinear. These are the attributes that it hands on.
_ATTRIBUTES = {
    "QLinearAdd": (),
    "QLinearMul": (),
    "QLinearSigmoid": (),
    "QLinearGlobalAveragePool": (),
    "QLinearLeakyRelu": ("alpha",),
    "QLinearSoftmax": ("axis",),
    "QLinearConcat": ("axis",),
    "QLinearAveragePool": ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides"),
    "QGemm": ("alpha", "transA", "transB"),
}
_FIRST_OPSET_WITH_AXES = 13


def contributed_body(node: Node, opset: int) -> onnx.FunctionProto | None:
    if node.domain != _DOMAIN or node.op_type not in _ATTRIBUTES or opset < _FIRST_OPSET_WITH_AXES:
        return None
    handed_on = [name for name in _ATTRIBUTES[node.op_type] if name in node.attributes]
    is_plain = not attribute(node, "channels_last") and attribute(node, "opset", opset) >= _FIRST_OPSET_WITH_AXES
    if not is_plain or not node.attributes.keys() <= {*handed_on, "channels_last", "opset"}:
        return None
    formal = [f"in{position}" for position in range(len(node.inputs))]
    given = [name if value is not None else "" for name, value in zip(formal, node.inputs, strict=True)]
    make, nodes = onnx.helper.make_node, []
    if node.op_type == "QLinearConcat":
        result, operands = given[:2], given[2:]
    else:
        count = 6 if node.op_type in ("QLinearAdd", "QLinearMul", "QGemm") else 3
        result, operands = given[count + (node.op_type == "QGemm") :], given[:count]
    # Only QGemm's second operand can have a scale for each column.
    axis = 0 if attribute(node, "transB") else 1
    floats = [f"float{start}" for start in range(0, len(operands), 3)]
    for number, name in enumerate(floats):
        nodes.append(make("DequantizeLinear", operands[3 * number : 3 * number + 3], [name], axis=axis))
    options = {name: attribute(node, name) for name in handed_on}
    if node.op_type == "QGemm" and given[6:7] not in ([], [""]):
        nodes.append(make("Mul", [given[1], given[4]], ["bias_scale"]))
        nodes.append(make("Cast", [given[6]], ["bias_steps"], to=onnx.TensorProto.FLOAT))
        nodes.append(make("Mul", ["bias_steps", "bias_scale"], ["bias"]))
        floats, options = [*floats, "bias"], {**options, "beta": options.get("alpha", 1.0)}
    operator = node.op_type.removeprefix("QLinear").removeprefix("Q")
    nodes.append(make(operator, floats, ["real" if any(result) else "y"], **options))
    if any(result):
        nodes.append(make("QuantizeLinear", ["real", *result], ["y"]))
    return onnx.helper.make_function("", "", formal, ["y"], nodes, [onnx.helper.make_opsetid("", opset)])
