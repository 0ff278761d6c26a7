"""What the graph alone says about how each node rounds."""

from dataclasses import dataclass

from convcheck.graph.decisions import QUANTIZERS, downstream
from convcheck.graph.model import Graph, Node, Value, all_nodes, name_of, reads, varying_nodes
from convcheck.graph.narrowing import PRODUCT_OPERANDS, marked_precision

from .formats import BY_PRECISION, FLOAT32, TF32, Format, format_of

EXACT_OPERATORS = frozenset(
    {
        *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat"),
        *("Split", "Slice", "Pad", "Gather", "GatherElements", "GatherND", "Where", "Relu", "Clip", "Neg", "Abs"),
        *("Max", "Min", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK", "Dropout", "If", "Loop", "Scan"),
    }
)
"""These copy or choose among values that are already rounded."""

_LAYOUT_OPERATORS = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast", "Neg"})
_LINEAR_OPERATORS = frozenset({"Add", "Sub", "Sum", "Mul", "Div", "BatchNormalization", *PRODUCT_OPERANDS})


@dataclass(frozen=True)
class Traits:
    results: tuple[Format, ...]
    """The format of each result."""
    operands: Format | None
    """The format to which a product rounds its operands, if the graph holds no Cast that does."""
    narrowest: Format
    """The narrowest format that a runtime may compute it in."""
    is_varying: bool
    """Whether it depends on the values of the inputs."""
    constants: frozenset[int]
    """The positions of the inputs that do not."""
    is_foldable: bool
    """Whether it is a sum or difference that a converter can merge into a later linear operator."""
    makes_table: bool
    reads_table: bool
    """Whether it looks up rows of a half-precision table. Only those get the table's noise, to save time."""
    requantizes: bool
    """Whether it is an integer kernel, or a quantizer that reads already quantized data.

    Any of its results may flip to the next step: one flip upstream moves later sums by part of a step, and integer
    kernels differ in how they rescale. The first quantizer of float data flips only where float rounding makes it.
    """


def find_traits(graph: Graph) -> dict[str, Traits]:
    """Describe each node, by its id."""
    fixed_nodes = set(graph.graph) - set(varying_nodes(graph))
    quantized = downstream(graph, lambda node: node.op_type in QUANTIZERS or node.op_type == "DequantizeLinear")

    def is_constant(value: Value | None) -> bool:
        return value is not None and (value.const_value is not None or value.producer() in fixed_nodes)

    traits = {}
    for node in all_nodes(graph):
        marked = BY_PRECISION.get(marked_precision(node) or "")
        results = tuple(format_of(value.dtype) for value in node.outputs)
        if marked is not None and marked is not TF32:
            results = tuple(marked if result is FLOAT32 else result for result in results)
        is_varying = node not in fixed_nodes
        reads_quantized = node.op_type in QUANTIZERS and reads(node)[0].name in quantized
        operands = marked if node.op_type in PRODUCT_OPERANDS else None
        traits[name_of(node)] = Traits(
            results=results,
            operands=operands,
            narrowest=operands or _half_around(node) or results[0],
            is_varying=is_varying,
            constants=frozenset(position for position, value in enumerate(node.inputs) if is_constant(value)),
            is_foldable=is_varying and node.op_type in ("Add", "Sub") and _feeds_linear_operator(node),
            makes_table=is_table(node.outputs[0]),
            reads_table=node.op_type == "Gather" and is_table(node.inputs[0]),
            requantizes=node.op_type.startswith("QLinear") or reads_quantized,
        )
    return traits


def is_table(value: Value | None) -> bool:
    """Tell whether a value is a half-precision weight, or the cast of a weight, that only lookups read."""
    if value is None or format_of(value.dtype) is FLOAT32 or value.is_graph_output():
        return False
    node = value.producer()
    weight = node.inputs[0] if node is not None and node.op_type == "Cast" else value
    is_weight = weight is not None and weight.const_value is not None
    return is_weight and all(use.node.op_type == "Gather" and use.idx == 0 for use in value.uses())


def _half_around(node: Node) -> Format | None:
    """Get the half format of a node that is cast to float32 and back, as where ONNX lacks the operator in bfloat16."""
    source = node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None
    casts = [source, *node.successors()]
    if source is None or len(casts) == 1 or any(cast is None or cast.op_type != "Cast" for cast in casts):
        return None
    half = format_of(reads(source)[0].dtype)
    returns_to_it = all(format_of(cast.outputs[0].dtype) is half for cast in node.successors())
    return half if returns_to_it and half is not FLOAT32 else None


def _feeds_linear_operator(node: Node) -> bool:
    return any(
        reader.op_type in _LINEAR_OPERATORS or (reader.op_type in _LAYOUT_OPERATORS and _feeds_linear_operator(reader))
        for reader in node.successors()
    )
