"""Which layer a node or a tensor belongs to, in a float graph or in the form of a quantized one."""

from collections.abc import Iterator, Mapping

from convcheck.graph.model import Graph, Node, Value, constant, name_of, reads

VIEWS = frozenset({"Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast", "Dropout"})
PASSED_THROUGH = VIEWS | {"QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear"}
CLIPS = frozenset({"Relu", "Clip"})
PRODUCTS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN"})
_PER_CHANNEL = frozenset({"Add", "Sub", "Mul", "Div", "BatchNormalization"})

Lineage = frozenset[str]
"""The names of the source's nearest weights and inputs that a tensor is computed from."""
UNKNOWN = "?"


def stored(value: Value | None) -> Value | None:
    """Find the float constant that a value only rearranges."""
    while value is not None and (node := value.producer()) is not None and node.op_type in VIEWS:
        value = node.inputs[0]
    is_float = value is not None and value.const_value is not None and value.const_value.dtype.is_floating_point()
    return value if is_float else None


def weight_of(node: Node) -> Value | None:
    """Get the first weight of a product, or the table of an embedding."""
    operands = node.inputs[:1] if node.op_type == "Gather" else node.inputs[:2] if node.op_type in PRODUCTS else ()
    return next(filter(None, map(stored, operands)), None)


def data_of(node: Node) -> Value:
    """Get the first operand that is no weight."""
    return next((value for value in reads(node) if stored(value) is None), reads(node)[0])


def readers_of(value: Value) -> Iterator[Node]:
    """Yield the nodes that compute on a value, behind views and quantizers."""
    for node, position in value.uses():
        if node.op_type in PASSED_THROUGH:
            yield from readers_of(node.outputs[0]) if position == 0 else ()
        elif node.op_type != "Shape":
            yield node


def next_step(node: Node) -> Node | None:
    """Find the only reader of a node's result, if that shifts or scales each channel by a constant."""
    readers = list(readers_of(node.outputs[0]))
    return readers[0] if len(readers) == 1 and _is_per_channel(readers[0]) else None


def bias_of(product: Node) -> Value | None:
    if product.op_type in ("Conv", "ConvTranspose", "Gemm") and len(reads(product)) > 2:
        return stored(product.inputs[2])
    step = next_step(product)
    return next(filter(None, map(stored, step.inputs))) if step is not None and step.op_type == "Add" else None


def head_of(value: Value) -> Node | None:
    """Find the node that stands for the layer which computes a value. A product stands for its bias and activation."""
    node = value.producer()
    if node is None or not node.inputs or (node.op_type not in PASSED_THROUGH | CLIPS and not _is_per_channel(node)):
        return node
    head = head_of(data_of(node))
    is_own_layer = _is_per_channel(node) and (head is None or weight_of(head) is None)
    return node if is_own_layer else head


def lineages(graph: Graph, source_weights: Mapping[str, str] | None = None) -> dict[Value, Lineage]:
    """A tensor has the same lineage in the source and in a port. `source_weights` names the port's in the source."""
    found = {value: frozenset([name_of(value)]) for value in graph.graph.inputs}
    for node in graph.graph:
        lineage = frozenset[str]().union(*(found.get(value, ()) for value in reads(node)))
        if node.op_type in ("Shape", "Size"):
            lineage = frozenset()
        elif (weight := weight_of(node)) is not None:
            name = name_of(weight)
            lineage = frozenset([name if source_weights is None else source_weights.get(name, UNKNOWN)])
        found |= dict.fromkeys(node.outputs, lineage)
    return found


def _is_per_channel(node: Node) -> bool:
    constants = [array for value in node.inputs if (array := constant(stored(value))) is not None]
    if node.op_type not in _PER_CHANNEL or len(constants) != len(node.inputs) - 1:
        return False
    return all(array.size == max(array.shape, default=1) for array in constants)
