"""The operator test cases ("node cases") that the onnx package generates."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

from convcheck.graph.finish import finish
from convcheck.graph.model import Graph
from convcheck.graph.origin import Origin
from convcheck.tensors import Tensors

_EXCLUDED_NAMES = re.compile("_expanded|training|bernoulli")


@dataclass(frozen=True)
class NodeCase:
    """One test case: a small model, its inputs, the expected outputs and the tolerance."""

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
    """Yield the cases in the default domain whose inputs and outputs are all tensors of standard types."""
    with warnings.catch_warnings(action="ignore"):
        test_cases = collect_testcases()
    for test_case in test_cases:
        if _is_plain(test_case):
            yield _to_node_case(test_case)


def _is_plain(test_case: TestCase) -> bool:
    assert test_case.model is not None and test_case.data_sets is not None
    if _EXCLUDED_NAMES.search(test_case.name) or any(node.domain for node in test_case.model.graph.node):
        return False
    inputs, outputs = test_case.data_sets[0]
    return all(_is_standard_tensor(value) for value in (*inputs, *outputs))


def _is_standard_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 1 and value.dtype.kind in "fiub"


def _to_node_case(test_case: TestCase) -> NodeCase:
    """Copy the case's model, and turn every input after the first into a constant."""
    assert test_case.model is not None and test_case.data_sets is not None
    input_arrays, output_arrays = test_case.data_sets[0]
    model = onnx.ModelProto.FromString(test_case.model.SerializeToString())
    inputs = {value.name: np.asarray(array) for value, array in zip(model.graph.input, input_arrays, strict=True)}
    expected = {value.name: np.asarray(array) for value, array in zip(model.graph.output, output_arrays, strict=True)}
    for name in list(inputs)[1:]:
        constant = inputs.pop(name)
        model.graph.initializer.append(onnx.numpy_helper.from_array(constant, name))
    del model.graph.input[1:]
    return NodeCase(test_case.name, model, inputs, expected, test_case.rtol, test_case.atol)
