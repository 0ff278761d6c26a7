"""Function bodies for the quantized contrib operators (domain com.microsoft) that ONNX Runtime's quantizer emits."""

from typing import TypeVar

import onnx
from onnx.helper import make_function, make_node, make_opsetid

from convcheck.graph.model import Node, attribute

_Input = TypeVar("_Input")

_DOMAIN = "com.microsoft"
# Each is a float operator between DequantizeLinear and QuantizeLinear. These attributes go to the float operator.
ATTRIBUTES = {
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
    """Build a function body that dequantizes, computes in float, and quantizes. Return None if there is none."""
    if not _has_body(node, opset):
        return None
    parameters = [f"in{position}" for position in range(len(node.inputs))]
    # ONNX writes "" for an optional input that is left out.
    inputs = ["" if value is None else name for name, value in zip(parameters, node.inputs, strict=True)]
    operands, bias, output_quantization = split_inputs(node.op_type, inputs)

    # Only QGemm's second operand can have a scale for each column.
    axis = 0 if attribute(node, "transB") else 1
    nodes = []
    float_inputs = []
    for start in range(0, len(operands), 3):
        name = f"float{start}"
        nodes.append(make_node("DequantizeLinear", operands[start : start + 3], [name], axis=axis))
        float_inputs.append(name)
    attributes = {name: attribute(node, name) for name in ATTRIBUTES[node.op_type] if name in node.attributes}
    if bias:
        a_scale = operands[1]
        b_scale = operands[4]
        nodes.append(make_node("Mul", [a_scale, b_scale], ["bias_scale"]))
        nodes.append(make_node("Cast", [bias], ["bias_steps"], to=onnx.TensorProto.FLOAT))
        nodes.append(make_node("Mul", ["bias_steps", "bias_scale"], ["bias"]))
        float_inputs.append("bias")
        attributes["beta"] = attributes.get("alpha", 1.0)

    operator = float_operator(node.op_type)
    if any(output_quantization):
        nodes.append(make_node(operator, float_inputs, ["real"], **attributes))
        nodes.append(make_node("QuantizeLinear", ["real", *output_quantization], ["y"]))
    else:
        nodes.append(make_node(operator, float_inputs, ["y"], **attributes))
    return make_function("", "", parameters, ["y"], nodes, [make_opsetid("", opset)])


def _has_body(node: Node, opset: int) -> bool:
    if node.domain != _DOMAIN or node.op_type not in ATTRIBUTES or opset < _FIRST_OPSET_WITH_AXES:
        return False
    if attribute(node, "channels_last") or attribute(node, "opset", opset) < _FIRST_OPSET_WITH_AXES:
        return False
    return node.attributes.keys() <= {*ATTRIBUTES[node.op_type], "channels_last", "opset"}


def float_operator(operator: str) -> str:
    return operator.removeprefix("QLinear").removeprefix("Q")


def split_inputs(operator: str, inputs: list[_Input]) -> tuple[list[_Input], _Input | None, list[_Input]]:
    """Split the inputs into the operands, the bias if there is one, and the output's scale and zero point.

    Each operand is three inputs in a row: the tensor, its scale and its zero point.
    """
    match operator:
        case "QLinearConcat":
            return inputs[2:], None, inputs[:2]
        case "QGemm":
            bias = inputs[6] if len(inputs) > 6 else None
            return inputs[:6], bias, inputs[7:]
        case "QLinearAdd" | "QLinearMul":
            return inputs[:6], None, inputs[6:]
    return inputs[:3], None, inputs[3:]
