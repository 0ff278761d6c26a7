"""Finding the layers of a quantized ONNX file that its runtime computes wrongly, each on exact inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from convcheck import registry
from convcheck.errors import Unsupported
from convcheck.graph.cut import cut
from convcheck.graph.decisions import exposing
from convcheck.graph.model import Graph, Node, constant, name_of, reads, spec_of, varying_nodes
from convcheck.graph.quantized.ends import is_quantized_node
from convcheck.plugins import Backend
from convcheck.quantization.findings import LayerName, WrongKernel
from convcheck.tensors import Array, Tensors

_RUNTIME = "onnxruntime"
_CONVERSIONS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear"})
_MOVES = frozenset({"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"})
_FUSED_BEFORE_A_QUANTIZER = frozenset({"Relu", "Clip", "Add", "QuantizeLinear"})
_MOST_STEPS = 1.5
"""A right kernel may round to the next step."""
_FLOAT_ERROR = 1e-3
_ERROR_OF_ROUNDED_DATA = 0.05
"""A kernel with quantized weights may round finer data to 8 bits."""


def wrong_kernels(graph: Graph, inputs: Tensors, layer_of: Callable[[Node], LayerName]) -> list[WrongKernel]:
    """List them, the worst first. Raise `Unsupported` if the graph cannot be evaluated exactly."""
    runtime: Backend = registry.backend_class(_RUNTIME)()
    parts = {node: _kernel_of(node, graph) for node in varying_nodes(graph) if _is_kernel(node)}
    needed = {name_of(value) for part in parts.values() for value in part.graph.inputs} - inputs.keys()
    values = inputs | _exactly(exposing(graph, needed), inputs)
    found = []
    for node, part in parts.items():
        fed = {name_of(value): values[name_of(value)].astype(spec_of(value).dtype) for value in part.graph.inputs}
        (expected,) = _exactly(part, fed).values()
        errors = _errors(runtime, part, fed, expected)
        if errors.any():
            relative = float(np.sqrt(np.square(errors).sum() / (np.square(expected, dtype=float).sum() or 1)))
            cause = next(_causes(runtime, part, fed, expected), "")
            found.append(WrongKernel(layer_of(node), float(errors.max()), relative, float((errors > 0).mean()), cause))
    return sorted(found, key=lambda kernel: -kernel.relative)


def _is_kernel(node: Node) -> bool:
    if node.op_type in _CONVERSIONS | _MOVES:
        return False
    reads_steps = any(before.op_type == "DequantizeLinear" for before in _fused_before(node))
    return reads_steps or is_quantized_node(node) or node.op_type.startswith("QLinear") or "Integer" in node.op_type


def _fused_before(node: Node) -> Iterator[Node]:
    """Yield the nodes from each operand back to its quantizer. A runtime moves values as whole numbers."""
    for value in reads(node) if node.op_type not in _MOVES else reads(node)[:1]:
        producer = value.producer()
        if producer is not None and producer.op_type in _MOVES | {"QuantizeLinear", "DequantizeLinear"}:
            yield producer
            yield from () if producer.op_type == "QuantizeLinear" else _fused_before(producer)


def _kernel_of(node: Node, graph: Graph) -> Graph:
    """Cut out a node with the quantizers around it, which a runtime fuses with it."""
    members = {node, *_fused_before(node)}
    end, passed = node, []
    while len(readers := end.outputs[0].consumers()) == 1 and readers[0].op_type in _FUSED_BEFORE_A_QUANTIZER:
        passed.append(end := readers[0])
        if end.op_type == "QuantizeLinear":
            break
    after = [reader for reader in end.outputs[0].consumers() if reader.op_type == "DequantizeLinear"]
    tail = [*passed, after[0]] if after else []
    members.update(tail)
    return cut(graph, [one for one in graph.graph if one in members], [(node, *tail)[-1].outputs[0]])


def _exactly(graph: Graph, inputs: Tensors) -> Tensors:
    outputs: Tensors = registry.role("envelope")(graph).run(inputs, None).outputs
    return outputs


def _errors(runtime: Backend, part: Graph, inputs: Tensors, expected: Array) -> Array:
    """Measure each result's error, or 0 where rounding explains it."""
    try:
        (got,) = runtime.build(part).run(inputs).values()
    except Unsupported:
        return np.zeros(())
    last = part.graph[-1]
    scale = constant(last.inputs[1]) if last.op_type == "DequantizeLinear" else None
    allowed = _MOST_STEPS * (1 if scale is None else np.abs(scale).max())
    if expected.dtype.kind == "f":
        share = _FLOAT_ERROR if _has_bytes_for_data(part) else _ERROR_OF_ROUNDED_DATA
        allowed = max(share * np.abs(expected).max(initial=0), 0 if scale is None else allowed)
    errors = np.abs(got.astype(np.float64) - expected)
    return np.where(errors > allowed, errors, 0)


def _has_bytes_for_data(part: Graph) -> bool:
    values = (*part.graph.inputs, *(value for node in varying_nodes(part) for value in node.outputs))
    return any(spec_of(value).dtype in ("int8", "uint8") for value in values)


def _causes(runtime: Backend, part: Graph, inputs: Tensors, expected: Array) -> Iterator[str]:
    for cause, options in runtime.known_causes().items():
        settings = {name.replace("-", "_"): value for name, value in options.items()}
        if not _errors(replace(runtime, **settings), part, inputs, expected).any():  # type: ignore[type-var]
            yield cause
