"""Seeded faults of the kinds that converters make.

Each mutation changes one node in place and returns True, or returns False if it does not apply to that node.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from convcheck.graph.model import Graph, Node, attribute, constant, spec_of
from convcheck.tensors import Array

Random = np.random.Generator


def _set_attributes(node: Node, **attributes: object) -> None:
    converted = ir.convenience.convert_attributes(attributes)  # type: ignore[arg-type]
    node.attributes.update({attr.name: attr for attr in converted})


def _replace_input(node: Node, position: int, array: Array) -> None:
    assert node.graph is not None
    tensor = ir.tensor(array)
    value = ir.val(f"{node.name}/mutated{position}", tensor.dtype, array.shape, const_value=tensor)
    node.graph.register_initializer(value)
    node.replace_input_with(position, value)


def wrong_epsilon(node: Node, random: Random) -> bool:
    """Change the epsilon of a normalization, or a tiny constant that an Add uses as one."""
    epsilon = float(random.choice([1e-3, 1e-4, 2e-5, 1e-6]))
    added = constant(node.inputs[1]) if node.op_type == "Add" else None
    if node.op_type in ("BatchNormalization", "LayerNormalization", "InstanceNormalization", "GroupNormalization"):
        _set_attributes(node, epsilon=epsilon)
    elif added is not None and added.size == 1 and 0 < added.item() < 1e-4:
        _replace_input(node, 1, np.full_like(added, epsilon))
    else:
        return False
    return True


def wrong_pad(node: Node, random: Random) -> bool:
    """Change the mode of a Pad, or move one pixel of a Conv's padding to the other side."""
    if node.op_type == "Pad":
        _set_attributes(node, mode="constant" if attribute(node, "mode") != "constant" else "edge")
        return True
    pads = list(attribute(node, "pads", []))
    if node.op_type != "Conv" or not any(pads):
        return False
    axis = random.integers(len(pads) // 2)
    pads[axis] -= 1
    pads[axis + len(pads) // 2] += 1
    _set_attributes(node, pads=pads)
    return True


def wrong_axis(node: Node, random: Random) -> bool:
    if node.op_type == "Softmax":
        _set_attributes(node, axis=-2)
    elif node.op_type == "ReduceMean" and "axes" in node.attributes and attribute(node, "keepdims", 1):
        _set_attributes(node, axes=[-2])
    else:
        return False
    return True


def wrong_gelu(node: Node, random: Random) -> bool:
    """Replace the exact GELU with its tanh approximation."""
    if node.op_type == "Gelu":
        _set_attributes(node, approximate="tanh")
    elif node.op_type == "Erf":
        _replace_erf_with_tanh(node)
    else:
        return False
    return True


def _replace_erf_with_tanh(node: Node) -> None:
    """Turn erf(u), where u = x/√2, into tanh(a·u + b·u³)."""
    u = node.inputs[0]
    square = ir.node("Mul", [u, u])
    times_b = ir.node("Mul", [square.outputs[0], None])
    plus_a = ir.node("Add", [times_b.outputs[0], None])
    times_u = ir.node("Mul", [plus_a.outputs[0], u])
    steps = [square, times_b, plus_a, times_u]
    node.prepend(steps)
    a = 2 / np.pi**0.5
    b = a * (2 * 0.044715)
    _replace_input(times_b, 1, np.array(b, np.float32))
    _replace_input(plus_a, 1, np.array(a, np.float32))
    for number, step in enumerate(steps):
        step.name = step.outputs[0].name = f"{node.name}/tanh{number}"
    node.op_type = "Tanh"
    node.replace_input_with(0, times_u.outputs[0])


def wrong_rounding(node: Node, random: Random) -> bool:
    """Make a nearest Resize pick another neighbour, or truncate the mantissas of a layer's weights."""
    if node.op_type == "Resize" and attribute(node, "mode", "nearest") == "nearest":
        _set_attributes(node, nearest_mode=str(random.choice(["ceil", "round_prefer_ceil"])))
    elif (weights := _copy_of_weights(node)) is not None:
        dropped_bits = random.integers(6, 17)
        truncated = weights.view(np.int32) & np.int32(-1 << dropped_bits)
        _replace_input(node, 1, truncated.view(np.float32))
    else:
        return False
    return True


def wrong_weight(node: Node, random: Random) -> bool:
    """Add an error to one of a layer's weights."""
    weights = _copy_of_weights(node)
    if weights is None:
        return False
    position = random.integers(weights.size)
    weights.flat[position] += weights.std() * 10 ** random.uniform(-2, 1.5)
    _replace_input(node, 1, weights)
    return True


def inexact_weights(node: Node, random: Random, share: float) -> bool:
    """Scale each of a layer's weights up or down by `share`."""
    weights = _copy_of_weights(node)
    if weights is None:
        return False
    factors = 1 + share * random.choice([-1, 1], weights.shape)
    _replace_input(node, 1, weights * factors.astype(np.float32))
    return True


def inexact_int8_weights(node: Node, random: Random, share: float) -> bool:
    """Scale each of a quantized layer's weights up or down by `share`, and round them again."""
    steps = constant(node.inputs[0]) if node.op_type == "DequantizeLinear" else None
    if steps is None or steps.dtype != np.int8 or steps.ndim < 2:
        return False
    factors = 1 + share * random.choice([-1, 1], steps.shape)
    _replace_input(node, 0, (steps * factors).round().clip(-127, 127).astype(np.int8))
    return True


def _change_a_constant(node: Node, random: Random, kinds: str, change: Callable[[Array], Array]) -> bool:
    """Change one of the node's constants whose NumPy kind is in `kinds`. Shapes and indices, in int64, are left."""
    arrays = {position: constant(value) for position, value in enumerate(node.inputs)}
    fitting = {
        position: array
        for position, array in arrays.items()
        if array is not None and array.dtype.kind in kinds and array.dtype != np.int64 and np.isfinite(array).all()
    }
    if not fitting:
        return False
    position = int(random.choice(list(fitting)))
    array = fitting[position]
    changed = change(array.astype(np.float64))
    if array.dtype.kind != "f":
        changed = changed.clip(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    _replace_input(node, position, np.asarray(changed).astype(array.dtype))
    return True


def wrong_gain(node: Node, random: Random, size: float) -> bool:
    """Scale a whole constant: weights, a factor or a quantizer's scale."""
    return _change_a_constant(node, random, "f", lambda array: array * (1 + size * random.choice([-1, 1])))


def wrong_offset(node: Node, random: Random, size: float) -> bool:
    return _change_a_constant(node, random, "f", lambda array: array + size * np.abs(array).mean())


def noisy_constant(node: Node, random: Random, size: float) -> bool:
    return _change_a_constant(node, random, "f", lambda array: array * random.normal(1, size, array.shape))


def wrong_integer(node: Node, random: Random, size: float) -> bool:
    """Move a zero point, or some of a layer's quantized weights, by one step."""

    def moved(steps: Array) -> Array:
        is_moved = (random.random(steps.shape) < 3 * size) | (steps.size == 1)
        return np.asarray(steps + is_moved * random.choice([-1, 1], steps.shape))

    return _change_a_constant(node, random, "iu", moved)


def wrong_coefficient(node: Node, random: Random, size: float) -> bool:
    """Scale the attribute `alpha`, such as a slope."""
    if "alpha" not in node.attributes:
        return False
    _set_attributes(node, alpha=attribute(node, "alpha") * (1 + size))
    return True


def _copy_of_weights(node: Node) -> Array | None:
    """Copy the constant weights of a float32 Conv, MatMul or Gemm. Return None for any other node."""
    if node.op_type not in ("Conv", "MatMul", "Gemm"):
        return None
    weights = constant(node.inputs[1])
    if weights is None or spec_of(node.outputs[0]).dtype != "float32":
        return None
    return weights.copy()


Mutation = Callable[[Node, Random], bool]
MUTATIONS: dict[str, Mutation] = {
    "epsilon": wrong_epsilon,
    "pad": wrong_pad,
    "axis": wrong_axis,
    "GELU form": wrong_gelu,
    "rounding": wrong_rounding,
    "one weight": wrong_weight,
}
GENERAL_MUTATIONS: dict[str, Callable[..., bool]] = {
    "gain": wrong_gain,
    "offset": wrong_offset,
    "noise": noisy_constant,
    "integer": wrong_integer,
    "coefficient": wrong_coefficient,
}
"""Mutations that fit most operators, and take the relative `size` of their change."""


def mutated(graph: Graph, mutation: Mutation, random: Random) -> Graph | None:
    """Copy the graph and apply the mutation at a random node that it fits. Return None if it fits none."""
    graph = graph.clone()
    nodes = list(graph.graph)
    for position in random.permutation(len(nodes)):
        if mutation(nodes[position], random):
            return graph
    return None
