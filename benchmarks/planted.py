"""A backend with one fault: ONNX Runtime on a graph in which one node, if it is there, has been changed."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from mutations import MUTATIONS

from convcheck import evaluators
from convcheck.graph.model import Graph, Node, spec_of
from convcheck.plugins import Backend, Build


def inexact_result(node: Node, random: np.random.Generator) -> bool:
    """Any operator can have this fault: its result is 0.3% to 10% too large."""
    result = node.outputs[0]
    if spec_of(result).dtype != "float32" or node.graph is None:
        return False
    factor = ir.val("planted/factor", const_value=ir.tensor(np.array(1 + 10 ** random.uniform(-2.5, -1), np.float32)))
    node.graph.register_initializer(factor)
    scaled = ir.node("Mul", [None, factor], name="planted", outputs=[ir.Value(name=result.name, type=result.type)])
    result.replace_all_uses_with(scaled.outputs[0], replace_graph_outputs=True)
    result.name = "planted/result"
    scaled.replace_input_with(0, result)
    node.append(scaled)
    return True


FAULTS = {name.replace(" ", "-"): mutation for name, mutation in ({"result": inexact_result} | MUTATIONS).items()}


@dataclass(frozen=True)
class Planted(Backend):
    node: str = ""
    fault: str = "result"
    seed: int = 0

    def build(self, graph: Graph) -> Build:
        graph = graph.clone()
        for node in [node for node in graph.graph if node.name == self.node]:
            FAULTS[self.fault](node, np.random.default_rng(self.seed))
        return evaluators.first().build(graph)
