"""The plain node cases that the onnx package generates."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

from convcheck.graph.finish import finish
from convcheck.graph.model import Graph
from convcheck.graph.origin import Origin
from convcheck.tensors import Tensors

_LEFT_OUT = re.compile("_expanded|training|bernoulli")


@dataclass(frozen=True)
class NodeCase:
    name: str
    model: onnx.ModelProto
    inputs: Tensors
    expected: Tensors
    rtol: float
    atol: float

    @property
    def operator(self) -> str:
        return str(self.model.graph.node[-1].op_type)

    def graph(self) -> Graph:
        return finish(ir.serde.deserialize_model(self.model), lambda _: Origin())


def plain_cases() -> Iterator[NodeCase]:
    """The cases on tensors of standard types in the default domain, with inputs after the first made constant."""
    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases()
    for case in collected:
        assert case.model is not None and case.data_sets is not None
        inputs, outputs = case.data_sets[0]
        arrays = [*inputs, *outputs]
        if _LEFT_OUT.search(case.name) or any(node.domain for node in case.model.graph.node):
            continue
        if not all(
            isinstance(a, np.ndarray | np.generic) and a.dtype.isbuiltin == 1 and a.dtype.kind in "fiub" for a in arrays
        ):
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        named = {value.name: np.asarray(array) for value, array in zip(model.graph.input, inputs, strict=True)}
        for name in list(named)[1:]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(named.pop(name), name))
        del model.graph.input[1:]
        expected = {value.name: np.asarray(array) for value, array in zip(model.graph.output, outputs, strict=True)}
        yield NodeCase(case.name, model, named, expected, case.rtol, case.atol)
