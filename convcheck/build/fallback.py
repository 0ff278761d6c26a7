"""A model that runs in turns: on the backend, and on another engine for the nodes that a plan has moved there."""

from collections.abc import Callable

from convcheck import evaluators
from convcheck.graph.cut import cut
from convcheck.graph.model import Graph, Node, input_specs, is_used, output_specs
from convcheck.graph.partition import partition
from convcheck.graph.plan import ENGINES, is_marked
from convcheck.plugins import Build
from convcheck.tensors import Tensors


def is_moved(node: Node) -> bool:
    return any(is_marked(node, engine) for engine in ENGINES)


def build_relay(graph: Graph, build: Callable[[Graph], Build]) -> Build:
    split = partition(graph, lambda node: "moved" if is_moved(node) else None, needs_shapes=False)
    turns: list[tuple[list[str], Build]] = []
    for node in split.host.graph:
        if (part := split.regions.get(node.name or "")) is not None:
            built = build(part)
        else:
            part = cut(split.host, [node], list(filter(is_used, node.outputs)))
            built = evaluators.build_second(part)[1] if is_marked(node, "torch") else evaluators.first().build(part)
        turns.append(([spec.name for spec in input_specs(part)], built))

    def run(inputs: Tensors) -> Tensors:
        values = dict(inputs)
        for names, built in turns:
            values |= built.run({name: values[name] for name in names})
        return {spec.name: values[spec.name] for spec in output_specs(graph) if spec.name in values}

    builds = [built for _, built in turns]
    notes = tuple(dict.fromkeys(note for built in builds for note in built.notes))
    idle = None if split.regions else "the plan has moved every node to another engine"
    return Build(
        run, notes, tuple(r for b in builds for r in b.regions), idle, next((b.fault for b in builds if b.fault), None)
    )
