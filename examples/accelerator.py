"""An accelerator of your own, in one class. This one computes with NumPy, and one of its kernels has a bug.

convcheck compare model.onnx --backends examples/accelerator.py:Toy   # names the LeakyRelu
convcheck repair model.onnx --backend examples/accelerator.py:Toy     # keeps the LeakyRelu on the host
convcheck conformance --backend examples/accelerator.py:Toy --match "relu|matmul"
"""

from collections.abc import Callable

import numpy as np

from convcheck.graph.model import Graph, Node, constant, name_of
from convcheck.plugins import Accelerator, Runner
from convcheck.tensors import Array, Tensors

KERNELS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "MatMul": np.matmul,
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x, alpha=0.01: np.maximum(x, x * np.float32(0.01)),  # The bug: it ignores alpha.
}


class Toy(Accelerator):
    def declines(self, node: Node) -> str | None:
        if node.op_type not in KERNELS:
            return "Toy has no such kernel"
        return None

    def build_region(self, region: Graph) -> Runner:
        weights = {name: np.array(constant(value)) for name, value in region.graph.initializers.items()}

        def run(inputs: Tensors) -> Tensors:
            values = weights | inputs
            for node in region.graph:
                arguments = [values[name_of(value)] for value in node.inputs if value is not None]
                attributes = {name: attribute.value for name, attribute in node.attributes.items()}
                kernel = KERNELS[node.op_type]
                values[name_of(node.outputs[0])] = np.asarray(kernel(*arguments, **attributes))
            return {name_of(value): values[name_of(value)] for value in region.graph.outputs}

        return run
