"""Rewrites of integer kernels into float operators between quantizers. Quantized weights become float constants."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from convcheck.graph.lowering import contributed
from convcheck.graph.lowering.rewriter import Declined, Rewrite, Rewriter, static_value
from convcheck.graph.model import Node, Value, constant, name_of, reads
from convcheck.graph.quantized.grid import Grid, along, grid_of
from convcheck.tensors import Array

Optional = Value | None


@dataclass
class Unpacker:
    """It keeps the grid of each weight that it has turned into floats."""

    grids: dict[str, Grid] = field(default_factory=dict)

    def rewrite_for(self, node: Node) -> Rewrite | None:
        if node.op_type in contributed.ATTRIBUTES:
            return self._contributed
        if node.op_type == "Mul" and _integer_sums(node) is not None:
            return self._scaled_sums
        rewrites: dict[str, Rewrite] = {
            "QLinearConv": functools.partial(self._product, "Conv"),
            "QLinearMatMul": functools.partial(self._product, "MatMul"),
            "MatMulIntegerToFloat": self._matmul_to_float,
            "DynamicQuantizeMatMul": self._dynamic_matmul,
            "DynamicQuantizeLSTM": self._dynamic_lstm,
            "MatMulNBits": self._matmul_in_blocks,
            "GatherBlockQuantized": self._gather_in_blocks,
        }
        return rewrites.get(node.op_type)

    def dequantized_constant(self, write: Rewriter, steps: Value, scale: Value, *_: Optional, **__: int) -> Value:
        """Rewrite a DequantizeLinear of a constant, or of a QuantizeLinear of one."""
        grid = grid_of(write.node)
        quantizer = steps.producer()
        if quantizer is None:
            array = static_value(steps)
        elif quantizer.op_type == "QuantizeLinear" and (own := grid_of(quantizer)) is not None:
            array = own.steps(static_value(quantizer.inputs[0]))
        else:
            raise Declined
        if grid is None:
            raise Declined
        return self._weight(write, array, grid, scale.dtype)

    def _weight(self, write: Rewriter, steps: Array, grid: Grid, dtype: ir.DataType | None) -> Value:
        weight = write.constant(grid.real(steps), dtype)
        self.grids[name_of(weight)] = grid.as_used_by(steps)
        return weight

    def _real(self, write: Rewriter, x: Value, scale: Value, zero: Optional, axis: int) -> Value:
        """Dequantize an operand. Only a weight may have a scale for each index of `axis`."""
        steps = constant(x)
        if steps is None:
            return write("DequantizeLinear", x, scale, *filter(None, [zero]))
        zeros = None if zero is None else along(static_value(zero), steps.shape, axis)
        grid = Grid.of(along(static_value(scale), steps.shape, axis), zeros, steps.dtype)
        return self._weight(write, steps, grid, scale.dtype)

    def _bias(self, write: Rewriter, bias: Value, *scales: Value) -> Value:
        scale = np.asarray(math.prod(map(static_value, scales)))
        steps = static_value(bias)
        scale = scale.reshape(steps.shape) if scale.size == steps.size else scale
        return self._weight(write, steps, Grid.of(scale, None, steps.dtype), scales[0].dtype)

    def _product(self, operator: str, write: Rewriter, *inputs: Value, **attributes: Any) -> Value:
        x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
        operands = [
            self._real(write, x, x_scale, x_zero, -2),
            self._real(write, w, w_scale, w_zero, 0 if operator == "Conv" else -1),
            *(self._bias(write, one, x_scale, w_scale) for one in bias if one is not None),
        ]
        return write("QuantizeLinear", write(operator, *operands, **attributes), scale, zero)

    def _contributed(self, write: Rewriter, *inputs: Value, channels_last: int = 0, **attributes: Any) -> Value:
        name = write.node.op_type
        operands, bias, result = contributed.split_inputs(name, list(inputs))
        attributes.pop("opset", None)
        if channels_last:
            raise Declined
        axis = 0 if attributes.get("transB") else -1
        starts = range(0, len(operands), 3)
        floats = [self._real(write, operands[at], operands[at + 1], operands[at + 2], axis) for at in starts]
        if bias is not None:
            floats.append(self._bias(write, bias, operands[1], operands[4]))
            attributes["beta"] = attributes.get("alpha", 1.0)
        real = write(contributed.float_operator(name), *floats, **attributes)
        return write("QuantizeLinear", real, *result) if any(value is not None for value in result) else real

    def _scaled_sums(self, write: Rewriter, *_: Value) -> Value:
        """Rewrite the Mul that scales the sums of a MatMulInteger or a ConvInteger."""
        found = _integer_sums(write.node)
        assert found is not None
        product, bias, factor = found
        x, w, x_zero, w_zero = (*product.inputs, None, None)[:4]
        quantizer = None if x is None else _quantizer_of(x)
        if x is None or w is None or quantizer is None:
            raise Declined
        x_scale = quantizer.outputs[1] if len(quantizer.outputs) > 1 else reads(quantizer)[1]
        w_scale = _other_factor(write, factor, x_scale)
        is_conv = product.op_type == "ConvInteger"
        operands = self._real(write, x, x_scale, x_zero, 0), self._real(write, w, w_scale, w_zero, 0 if is_conv else -1)
        attributes = {name: attribute.value for name, attribute in product.attributes.items()}
        # The new product stands for the integer one, and not for the Mul.
        write.node.metadata_props.update(product.metadata_props)
        result = write(product.op_type.removesuffix("Integer"), *operands, **attributes)
        return result if bias is None else write("Add", result, self._bias(write, bias, factor))

    def _matmul_to_float(self, write: Rewriter, a: Value, b: Value, *rest: Value) -> Value:
        a_scale, b_scale, a_zero, b_zero, bias = (*rest, None, None, None)[:5]
        assert a_scale is not None and b_scale is not None
        result = write("MatMul", self._real(write, a, a_scale, a_zero, -2), self._real(write, b, b_scale, b_zero, -1))
        return result if bias is None else write("Add", result, bias)

    def _dynamic_matmul(
        self, write: Rewriter, a: Value, b: Value, scale: Value, zero: Optional = None, bias: Optional = None
    ) -> Value:
        quantizer = ir.node("DynamicQuantizeLinear", [a], num_outputs=3, metadata_props=write.node.metadata_props)
        real = write("DequantizeLinear", *write.add_node(quantizer))
        result = write("MatMul", real, self._real(write, b, scale, zero, -1))
        return result if bias is None else write("Add", result, bias)

    def _dynamic_lstm(self, write: Rewriter, *inputs: Value, **attributes: Any) -> list[Value]:
        def matrix(weight: Value, scale: Value, zero: Value) -> Value:
            steps = static_value(weight).transpose(0, 2, 1)
            scales, zeros = (static_value(one).reshape(len(steps), -1, 1) for one in (scale, zero))
            return self._weight(write, steps, Grid.of(scales, zeros, steps.dtype), scale.dtype)

        operands = [inputs[0], matrix(inputs[1], *inputs[8:10]), matrix(inputs[2], *inputs[10:12]), *inputs[3:8]]
        metadata = write.node.metadata_props
        return write.add_node(ir.node("LSTM", operands, attributes, num_outputs=3, metadata_props=metadata))

    def _matmul_in_blocks(
        self,
        write: Rewriter,
        a: Value,
        b: Value,
        scale: Value,
        zero: Optional = None,
        groups: Optional = None,
        bias: Optional = None,
        *,
        K: int,
        N: int,
        block_size: int,
        bits: int = 4,
        accuracy_level: int = 0,
    ) -> Value:
        """`accuracy_level` lets the kernel round `a`, as any kernel of quantized weights may."""
        steps = _unpacked(static_value(b).reshape(N, -1), bits)[:, :K]
        scales = static_value(scale).reshape(N, -1)
        zeros = np.full(scales.shape, 2 ** (bits - 1)) if zero is None else static_value(zero).reshape(N, -1)
        if zeros.dtype == np.uint8:
            zeros = _unpacked(zeros, bits)
        blocks = np.arange(K) // block_size if groups is None else static_value(groups)[:K]
        grid = Grid(scales[:, blocks].T.astype(np.float32), zeros[:, blocks].T.astype(np.float32), 0, 2**bits - 1)
        result = write("MatMul", a, self._weight(write, steps.T, grid, scale.dtype))
        return result if bias is None else write("Add", result, bias)

    def _gather_in_blocks(
        self,
        write: Rewriter,
        table: Value,
        indices: Value,
        scale: Value,
        zero: Optional = None,
        *,
        block_size: int = 128,
        gather_axis: int = 0,
        quantize_axis: int = 1,
        bits: int = 4,
    ) -> Value:
        steps, scales, zeros = static_value(table), static_value(scale), constant(zero)
        limits = Grid.of(scales, None, steps.dtype)
        low, high = limits.low, limits.high
        if steps.dtype == np.uint8:
            steps, high = _unpacked(steps, bits), 2**bits - 1
            zeros = np.array(2 ** (bits - 1)) if zeros is None else _unpacked(zeros, bits)[..., : scales.shape[-1]]
        parameters = (scales, np.zeros(()) if zeros is None else zeros)
        scales, zeros = (along(one.astype(np.float32), steps.shape, quantize_axis, block_size) for one in parameters)
        weight = self._weight(write, steps, Grid(scales, zeros, low, high), scale.dtype)
        return write("Gather", weight, indices, axis=gather_axis)


def _unpacked(packed: Array, bits: int) -> Array:
    """Split each byte along the last axis into its numbers, the lowest bits first."""
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], -1)


def _integer_sums(mul: Node) -> tuple[Node, Optional, Value] | None:
    """Find the integer product, its bias and its scale, if a Mul is the end of such a layer."""
    for sums, factor in (mul.inputs, mul.inputs[::-1]):
        cast = None if sums is None else sums.producer()
        node = reads(cast)[0].producer() if cast is not None and cast.op_type == "Cast" else None
        bias = None
        if node is not None and node.op_type == "Add" and constant(node.inputs[1]) is not None:
            bias = node.inputs[1]
            node = reads(node)[0].producer()
        if factor is not None and node is not None and node.op_type in ("MatMulInteger", "ConvInteger"):
            return node, bias, factor
    return None


def _quantizer_of(steps: Value) -> Node | None:
    node = steps.producer()
    if node is None or node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear"):
        return node
    return _quantizer_of(reads(node)[0])


def _other_factor(write: Rewriter, product: Value, factor: Value) -> Value:
    """Get the weight's scale from its product with the data's."""
    if product.const_value is not None:
        return write.constant((static_value(product) / static_value(factor)).ravel(), product.dtype)
    node = product.producer()
    if node is None or node.op_type != "Mul" or factor not in node.inputs:
        raise Declined
    other = next(value for value in reads(node) if value is not factor)
    return write.constant(static_value(other).ravel())
