"""Seeded faults of the kinds that converters make. Each changes one place of a graph."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from convcheck.graph.model import Graph, Node, attribute, constant, spec_of
from convcheck.tensors import Array

Random = np.random.Generator


def _set(node: Node, **attributes: object) -> None:
    node.attributes.update({attr.name: attr for attr in ir.convenience.convert_attributes(attributes)})  # type: ignore[arg-type]


def _replace(node: Node, position: int, array: Array) -> None:
    assert node.graph is not None
    tensor = ir.tensor(array)
    value = ir.val(f"{node.name}/mutated{position}", tensor.dtype, array.shape, const_value=tensor)
    node.graph.register_initializer(value)
    node.replace_input_with(position, value)


def wrong_epsilon(node: Node, random: Random) -> bool:
    epsilon = float(random.choice([1e-3, 1e-4, 2e-5, 1e-6]))
    added = constant(node.inputs[1]) if node.op_type == "Add" else None
    if node.op_type in ("BatchNormalization", "LayerNormalization"):
        _set(node, epsilon=epsilon)
    elif added is not None and added.size == 1 and 0 < added.item() < 1e-4:
        _replace(node, 1, np.full_like(added, epsilon))
    else:
        return False
    return True


def wrong_pad(node: Node, random: Random) -> bool:
    if node.op_type == "Pad":
        _set(node, mode="constant" if attribute(node, "mode") != "constant" else "edge")
        return True
    pads = list(attribute(node, "pads", []))
    if node.op_type != "Conv" or not any(pads):
        return False
    axis = random.integers(len(pads) // 2)
    pads[axis] -= 1
    pads[axis + len(pads) // 2] += 1
    _set(node, pads=pads)
    return True


def wrong_axis(node: Node, random: Random) -> bool:
    if node.op_type == "Softmax":
        _set(node, axis=-2)
    elif node.op_type == "ReduceMean" and "axes" in node.attributes and attribute(node, "keepdims", 1):
        _set(node, axes=[-2])
    else:
        return False
    return True


def wrong_gelu(node: Node, random: Random) -> bool:
    """The tanh form in the place of the exact one. With u = x/√2, erf(u) becomes tanh(a·u + b·u³)."""
    if node.op_type == "Gelu":
        _set(node, approximate="tanh")
    elif node.op_type == "Erf":
        u = node.inputs[0]
        steps = [ir.node("Mul", [u, u])]
        for operator in ("Mul", "Add"):
            steps.append(ir.node(operator, [steps[-1].outputs[0], None]))
        steps.append(ir.node("Mul", [steps[-1].outputs[0], u]))
        node.prepend(steps)
        for step, factor in zip(steps[1:], (2 * 0.044715, 1), strict=False):
            _replace(step, 1, np.array(2 / np.pi**0.5 * factor, np.float32))
        for number, step in enumerate(steps):
            step.name = step.outputs[0].name = f"{node.name}/tanh{number}"
        node.op_type = "Tanh"
        node.replace_input_with(0, steps[-1].outputs[0])
    else:
        return False
    return True


def wrong_rounding(node: Node, random: Random) -> bool:
    """Another neighbour in a nearest Resize, or a layer's weights cut off where they should be kept."""
    if node.op_type == "Resize" and attribute(node, "mode", "nearest") == "nearest":
        _set(node, nearest_mode=str(random.choice(["ceil", "round_prefer_ceil"])))
    elif (weights := _weights(node)) is not None:
        _replace(node, 1, (weights.view(np.int32) & np.int32(-1 << random.integers(6, 17))).view(np.float32))
    else:
        return False
    return True


def wrong_weight(node: Node, random: Random) -> bool:
    if (weights := _weights(node)) is None:
        return False
    weights.flat[random.integers(weights.size)] += weights.std() * 10 ** random.uniform(-2, 1.5)
    _replace(node, 1, weights)
    return True


def inexact_weights(node: Node, random: Random, share: float) -> bool:
    """Each is off by `share`, up or down."""
    if (weights := _weights(node)) is not None:
        _replace(node, 1, weights * (1 + share * random.choice([-1, 1], weights.shape)).astype(np.float32))
    return weights is not None


def _weights(node: Node) -> Array | None:
    array = constant(node.inputs[1]) if node.op_type in ("Conv", "MatMul", "Gemm") else None
    return None if array is None or spec_of(node.outputs[0]).dtype != "float32" else array.copy()


Mutation = Callable[[Node, Random], bool]
MUTATIONS: dict[str, Mutation] = {
    "epsilon": wrong_epsilon,
    "pad": wrong_pad,
    "axis": wrong_axis,
    "GELU form": wrong_gelu,
    "rounding": wrong_rounding,
    "one weight": wrong_weight,
}


def mutated(graph: Graph, mutation: Mutation, random: Random) -> Graph | None:
    """With the fault at a random one of the places that can have it."""
    graph = graph.clone()
    nodes = list(graph.graph)
    return graph if any(mutation(nodes[position], random) for position in random.permutation(len(nodes))) else None
