"""The torch dialect of the source writer: parameters, layers, and calls of the operators' functions."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from convcheck.codegen.sizes import Sizes
from convcheck.codegen.spelling import call, literal
from convcheck.codegen.writer import Weight, Writer, number_of
from convcheck.graph.model import Graph, Node, Value, attribute, declares_true_shapes, name_of
from convcheck.graph.origin import origin_of
from convcheck.graph.weights import is_trained

from .arrays import DTYPES
from .binding import Call, Unwrapped, bind
from .definitions import IMPORTED_NAMES, function_names, inlined
from .operators.table import Function


def is_floating(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def rank_of(value: Value) -> int:
    """-1 if it is not known."""
    return -1 if value.shape is None else len(value.shape)


def shape_of(value: Value) -> tuple[int, ...]:
    """Of a constant; empty for anything else."""
    return () if value.const_value is None else tuple(value.const_value.shape.numpy())


def transposed_weight(value: Value) -> Value | None:
    """The constant matrix whose transpose `value` is."""
    node = value.producer()
    if node is None or node.op_type != "Transpose" or list(attribute(node, "perm", [1, 0])) != [1, 0]:
        return None
    weight = node.inputs[0]
    return weight if weight is not None and len(shape_of(weight)) == 2 else None


class TorchWriter(Writer):
    def __init__(self, graph: Graph, idioms: Mapping[Function, Callable[..., str | Sequence[str] | None]]) -> None:
        super().__init__(graph, [*IMPORTED_NAMES, *function_names(), "Model", "load"], dir(torch.nn.Module()))
        self.called: list[Function] = []
        self.absorbed: dict[Node, Value] = {}
        """Nodes whose work an earlier one has done, each with the value that holds its result."""
        self._idioms, self._sizes = idioms, Sizes(self._measure)
        self._measured: dict[object, str] = {}
        self._layers: dict[object, str] = {}
        self._prelude: list[str] = []

    def write_node(self, node: Node) -> None:
        if node in self.absorbed:
            self.texts[node.outputs[0]] = self.text(self.absorbed[node])
            return
        if transposed_weight(node.outputs[0]) or (node.graph is self.graph.graph and self._sizes.follow(node)):
            return
        bound = bind(node, self.graph)
        found = self._idiom(node, bound) or self._call(node, bound)
        for value, expression in zip(node.outputs, [found] if isinstance(found, str) else found, strict=False):
            self.texts[value] = self.variable(node, value, expression)

    def text(self, value: Value) -> str:
        if (weight := transposed_weight(value)) is not None:
            return f"{self.text(weight)}.T"
        if (sizes := self._sizes.known.get(value)) is not None and value.dtype is not None:
            items = sizes.items[0] if sizes.is_scalar else f"[{', '.join(sizes.items)}]"
            return f"torch.tensor({items}, dtype={DTYPES[value.dtype]})"
        return super().text(value)

    def items(self, argument: Any) -> list[str] | None:
        """An expression for each integer of a list, unless only a tensor holds them."""
        if isinstance(argument, Unwrapped):
            sizes = self._sizes.known.get(argument.value)
            return None if sizes is None else list(sizes.items)
        return list(map(literal, argument))

    def argument(self, argument: Any) -> str:
        if isinstance(argument, Value):
            return self.text(argument)
        if isinstance(argument, Unwrapped):
            if (items := self.items(argument)) is not None:
                return f"[{', '.join(items)}]" if argument.is_list else items[0]
            tensor = self.text(argument.value)
            return f"{tensor}.reshape(-1).tolist()" if argument.is_list else f"{argument.kind.__name__}({tensor})"
        if isinstance(argument, ir.Graph):
            name, outer = self.names.fresh(argument.name or "body"), self._prelude
            self._prelude = outer + self.function(name, argument, "Tensor")
            return name
        if isinstance(argument, np.ndarray):
            return self.field(ir.val("fill", const_value=ir.tensor(argument)))
        return literal(argument)

    def field(self, value: Value) -> str:
        tensor = value.const_value
        assert tensor is not None
        if (number := number_of(value)) is not None and not shape_of(value):
            return call(
                "torch.tensor",
                literal(number),
                dtype=None if tensor.dtype == ir.DataType.INT64 else _unusual(tensor.dtype),
            )
        name = self.field_names.fresh(name_of(value).removesuffix("/folded"))
        self.weights[name] = Weight(tensor)
        zeros = call("torch.zeros", *map(str, shape_of(value) or [()]), dtype=_unusual(tensor.dtype))
        self.fields.append(f"self.{name} = nn.{'Parameter' if is_trained(value) else 'Buffer'}({zeros})")
        return f"self.{name}"

    def is_free(self, value: Value) -> bool:
        """Whether it is a floating-point constant that no field holds yet."""
        return value.const_value is not None and is_floating(value) and value not in self.texts

    def layer(
        self,
        node: Node,
        kind: str,
        sizes: Sequence[Any],
        options: dict[str, Any],
        weights: dict[str, Value],
        is_flipped: bool = False,
    ) -> str | None:
        """The expression for a layer that holds `weights`. None if one is computed, or belongs to another layer."""
        key = (call(kind, **options), is_flipped, *weights.values())
        if key not in self._layers:
            # Exporters share constants such as a bias of zeros, of which each layer can have a copy.
            if any(v.const_value is None or (is_trained(v) and not self.is_free(v)) for v in weights.values()):
                return None
            name = self._layers[key] = self.add_layer(node, weights["weight"], kind, sizes, options)
            for part, value in weights.items():
                assert value.const_value is not None
                flips = is_flipped and part == "weight"
                self.weights[f"{name}.{part}"] = Weight(value.const_value, np.transpose if flips else np.asarray)
                if is_trained(value):
                    self.texts[value] = f"self.{name}.{part}" + ".T" * flips
            if kind.startswith("BatchNorm"):
                self.weights[f"{name}.num_batches_tracked"] = Weight(ir.tensor(np.zeros((), np.int64)))
        return f"self.{self._layers[key]}"

    def add_layer(self, node: Node, weight: Value, kind: str, sizes: Sequence[Any], options: dict[str, Any]) -> str:
        """Named after the module that had the weight, or else after the node's origin."""
        owner = re.fullmatch(r"([\w.]+)\.weight\w*", name_of(weight))
        is_own = owner and not (len(weight.consumers()) > 1 and kind == "Embedding")
        name = self.field_names.fresh(owner[1] if owner and is_own else origin_of(node).module or kind.lower())
        made = call(f"nn.{kind}", *map(literal, sizes), **options, dtype=_unusual(weight.dtype))
        self.fields.append(f"self.{name} = {made}")
        return name

    def _idiom(self, node: Node, bound: Call) -> str | Sequence[str] | None:
        if (idiom := self._idioms.get(bound.function)) is None:
            return None
        try:
            inspect.signature(idiom).bind(self, node, *bound.arguments, **bound.keywords)
        except TypeError:
            return None
        return idiom(self, node, *bound.arguments, **bound.keywords)

    def _call(self, node: Node, bound: Call) -> str | list[str]:
        self._prelude = []
        arguments = list(map(self.argument, bound.arguments))
        keywords = {name: self.argument(value) for name, value in bound.keywords.items()}
        expression = inlined(bound.function, arguments, keywords)
        if expression is None:
            self.called.append(bound.function)
            expression = call(bound.function.__name__, *arguments, *(f"{k}={text}" for k, text in keywords.items()))
        if not bound.returns_tuple:
            return expression
        return self.body.unpack(expression, [self.hint(node, value) for value in node.outputs], self._prelude)

    def _measure(self, value: Value, axis: int) -> str:
        named = getattr((value.shape or ir.Shape([]))[axis], "value", None) or ""
        key = named if named and declares_true_shapes(self.graph) else (value, axis)
        if key not in self._measured:
            hint = named if re.fullmatch(r"[a-z_]{3,20}", named) else "size" if axis else "batch"
            self._measured[key] = self.body.measure(f"{self.text(value)}.shape[{axis}]", hint)
        return self._measured[key]


def _unusual(dtype: ir.DataType | None) -> torch.dtype | None:
    return None if dtype in (None, ir.DataType.FLOAT) else DTYPES[dtype]
