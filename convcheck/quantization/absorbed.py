"""Putting back the ReLUs and clips that a converter has dropped, because the quantizer after them clips anyway."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from convcheck.graph.model import Graph, Node, Value, add_constant, attribute, constant, reads
from convcheck.graph.quantized.form import Form, Quantizer
from convcheck.quantization.layers import CLIPS, PASSED_THROUGH, UNKNOWN, Lineage, lineages, stored

Bounds = tuple[float, float]
_OPEN = (-math.inf, math.inf)
_KEEP_BOUNDS = PASSED_THROUGH | {"MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Slice", "Resize", "Pad"}
_FIRST_OPSET_WITH_BOUND_INPUTS = 11


def restore_clips(form: Form, source: Graph, lineage: Mapping[Value, Lineage]) -> None:
    """Add each of the source's clips that a quantizer stands in for, in place. That changes no quantized value."""
    source_lineage = lineages(source)
    clips: dict[Lineage, list[Bounds]] = {}
    for node in source.graph:
        if node.op_type in CLIPS:
            clips.setdefault(source_lineage[node.outputs[0]], []).append(_bounds_of(node))
    for quantizer in form.quantizers:
        grid = quantizer.grid
        if grid is None or grid.scale.size > 1:
            continue
        own = lineage[quantizer.node.outputs[0]]
        known = own - {UNKNOWN}
        fitting = [key for key in clips if key == own or (UNKNOWN in own and known < key and _may_be_any(key, lineage))]
        bounds = [one for key in fitting for one in clips[key]]
        step = float(grid.scale)
        held = _bounds_before(quantizer.tensor)
        low = max((low for low, _ in bounds if held[0] < low <= grid.bottom + step / 2), default=-math.inf)
        highs = (high for floor, high in bounds if floor <= grid.bottom + step / 2 and held[1] > high)
        high = min((high for high in highs if high >= grid.top - step / 2), default=math.inf)
        if (low, high) != _OPEN:
            _insert_clip(quantizer, (low, high), form.graph)


def _may_be_any(key: Lineage, lineage: Mapping[Value, Lineage]) -> bool:
    """Tell whether one of these weights has not been found in the port, and so may be the unknown one."""
    return not key <= frozenset[str]().union(*set(lineage.values()))


def _bounds_of(node: Node) -> Bounds:
    if node.op_type == "Relu":
        return 0.0, math.inf
    given = [constant(stored(value)) for value in (*node.inputs[1:], None, None)[:2]]
    low, high = (
        float(attribute(node, name, default) if array is None else array.item())
        for name, default, array in zip(("min", "max"), _OPEN, given, strict=True)
    )
    return low, high


def _bounds_before(value: Value) -> Bounds:
    """Find the bounds that the port's own clips keep a tensor in."""
    node = value.producer()
    if node is None or node.op_type not in _KEEP_BOUNDS | CLIPS:
        return _OPEN
    low, high = _bounds_before(reads(node)[0])
    own = _bounds_of(node) if node.op_type in CLIPS else _OPEN
    return max(low, own[0]), min(high, own[1])


def _insert_clip(quantizer: Quantizer, bounds: Bounds, graph: Graph) -> None:
    tensor = quantizer.tensor
    name = f"{quantizer.name}/clip"
    inputs: list[Value | None] = [tensor]
    attributes = {}
    is_relu = bounds == (0, math.inf)
    for side, bound in () if is_relu else zip(("min", "max"), bounds, strict=True):
        if math.isinf(bound):
            inputs += [None] if graph.opset_imports[""] >= _FIRST_OPSET_WITH_BOUND_INPUTS else []
        elif graph.opset_imports[""] < _FIRST_OPSET_WITH_BOUND_INPUTS:
            attributes[side] = bound
        else:
            limit = np.array(bound, (tensor.dtype or ir.DataType.FLOAT).numpy())
            inputs.append(add_constant(graph.graph, f"{name}/{side}", limit))
    result = ir.Value(name=name, type=tensor.type, shape=tensor.shape)
    metadata = dict((tensor.producer() or quantizer.node).metadata_props)
    operator = "Relu" if is_relu else "Clip"
    quantizer.node.prepend(ir.node(operator, inputs, attributes, outputs=[result], name=name, metadata_props=metadata))
    quantizer.node.replace_input_with(0, result)
