"""One build of a quantized graph's form, in which each quantizer can be switched off, or given another grid."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from convcheck.evaluators import build_plain
from convcheck.graph.finish import remove_dead_nodes
from convcheck.graph.model import Graph, Node, Value, constant, name_of, reads
from convcheck.graph.quantized.form import Form, Quantizer
from convcheck.graph.quantized.grid import Grid, zero_point_of
from convcheck.quantization.layers import data_of
from convcheck.tensors import Array, Tensors

_LARGEST_STEP = 127


class Simulation:
    """`variables` are the constants that each run gives values for.

    `rounding` are the ids of products whose data a run may round to 8 bits, as kernels do that have quantized weights.
    """

    def __init__(self, form: Form, variables: Collection[str], rounding: Collection[str] = ()) -> None:
        graph = form.graph.clone()
        nodes = {name_of(node): node for node in graph.graph}
        self._graph = graph
        self._defaults: Tensors = {}
        for name in variables:
            value = graph.graph.initializers.pop(name)
            value.const_value = None
            graph.graph.inputs.append(value)
        for quantizer in form.quantizers:
            self._add_switch(quantizer, nodes[quantizer.name], nodes[name_of(quantizer.dequantizer)])
        for name in rounding:
            self._add_rounding(nodes[name])
        self._rounding = rounding
        remove_dead_nodes(graph)
        self._run = build_plain(graph).run

    def run(
        self,
        inputs: Tensors,
        variables: Tensors,
        on: Collection[str] = (),
        grids: Mapping[str, Grid] | None = None,
        coarseness: float = 1.0,
    ) -> Tensors:
        """Run with the quantizers `on`. `coarseness` is a factor on the steps of `rounding`."""
        settings = self._defaults | {f"{name}/on": np.array(True) for name in on}
        for name, grid in (grids or {}).items():
            for role, array in (("scale", grid.scale), ("zero", grid.zero)):
                if (default := self._defaults.get(f"{name}/{role}")) is not None:
                    settings[f"{name}/{role}"] = array.astype(default.dtype).reshape(default.shape)
        for name in self._rounding:
            settings[f"{name}/share"] = np.asarray(
                settings[f"{name}/share"] * coarseness, settings[f"{name}/share"].dtype
            )
        return self._run({**inputs, **variables, **settings})

    def _add_switch(self, quantizer: Quantizer, node: Node, dequantizer: Node) -> None:
        if quantizer.grid is not None:
            for position, role, value in ((1, "scale", node.inputs[1]), (2, "zero", zero_point_of(node))):
                if (array := constant(value)) is not None and array.dtype.name not in ("int4", "uint4"):
                    setting = self._setting(f"{node.name}/{role}", array)
                    node.replace_input_with(position, setting)
                    dequantizer.replace_input_with(position, setting)
        real = dequantizer.outputs[0]
        chosen = ir.Value(name=f"{node.name}/chosen", type=real.type, shape=real.shape)
        real.replace_all_uses_with(chosen)
        switch = self._setting(f"{node.name}/on", np.array(False))
        dequantizer.append(ir.node("Where", [switch, real, reads(node)[0]], outputs=[chosen], name=chosen.name))

    def _add_rounding(self, product: Node) -> None:
        def add(operator: str, *operands: Value) -> Value:
            name = f"{product.name}/rounding{len(self._graph.graph)}"
            node = ir.node(operator, operands, outputs=[ir.Value(name=name)], name=name)
            product.prepend(node)
            return node.outputs[0]

        data = data_of(product)
        dtype = (data.dtype or ir.DataType.FLOAT).numpy()
        share = self._setting(f"{product.name}/share", np.array(1 / _LARGEST_STEP, dtype))
        least = self._setting(f"{product.name}/least", np.array(2.0**-24, dtype))
        step = add("Max", add("Mul", add("ReduceMax", add("Abs", data)), share), least)
        product.replace_input_with(product.inputs.index(data), add("Mul", add("Round", add("Div", data, step)), step))

    def _setting(self, name: str, default: Array) -> Value:
        value = ir.val(name, ir.DataType.from_numpy(default.dtype), ir.Shape(default.shape))
        self._graph.graph.inputs.append(value)
        self._defaults[name] = np.array(default)
        return value


def constants_of(graph: Graph, names: Collection[str]) -> Tensors:
    return {name: array for name in names if (array := constant(graph.graph.initializers[name])) is not None}


def relative_error(got: Tensors, expected: Tensors) -> float:
    """Sum the power of each output's error, over its own. For whole numbers, that is the share that differ."""
    total = 0.0
    for name, array in expected.items():
        if got[name].shape != array.shape:
            total += 1
        elif array.dtype.kind in "iub":
            total += float((got[name] != array).mean()) if array.size else 0.0
        else:
            is_finite = np.isfinite(array)
            exact = array[is_finite].astype(np.float64)
            error = float(np.square(got[name][is_finite] - exact).sum())
            total += error / (float(np.square(exact).sum()) or 1.0) if np.isfinite(error) else 1.0
    return total
