"""A backend with a planted fault: it mutates one node, if the graph has that node, and runs ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from mutations import MUTATIONS

from convcheck import evaluators
from convcheck.graph.model import Graph, Node, spec_of
from convcheck.plugins import Backend, Build


def inexact_result(node: Node, random: np.random.Generator) -> bool:
    """Make the node's result 0.3% to 10% too large. Any operator with a float32 result can have this fault."""
    result = node.outputs[0]
    if spec_of(result).dtype != "float32" or node.graph is None:
        return False
    gain = np.array(1 + 10 ** random.uniform(-2.5, -1), np.float32)
    factor = ir.val("planted/factor", const_value=ir.tensor(gain))
    node.graph.register_initializer(factor)
    scaled = ir.node("Mul", [None, factor], name="planted", outputs=[ir.Value(name=result.name, type=result.type)])
    result.replace_all_uses_with(scaled.outputs[0], replace_graph_outputs=True)
    result.name = "planted/result"
    scaled.replace_input_with(0, result)
    node.append(scaled)
    return True


FAULTS = {name.replace(" ", "-"): mutation for name, mutation in ({"result": inexact_result} | MUTATIONS).items()}
"""Every fault, under a name that can go in a SPEC."""


@dataclass(frozen=True)
class Planted(Backend):
    node: str = ""
    """The id of the node that gets the fault."""
    fault: str = "result"
    seed: int = 0

    def build(self, graph: Graph) -> Build:
        graph = graph.clone()
        targets = [node for node in graph.graph if node.name == self.node]
        for node in targets:
            FAULTS[self.fault](node, np.random.default_rng(self.seed))
        return evaluators.first().build(graph)
