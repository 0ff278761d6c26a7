"""Running a model on its backend, except for the nodes that a plan has moved to another engine."""

from collections.abc import Callable

from convcheck import evaluators
from convcheck.graph.cut import cut
from convcheck.graph.model import Graph, Node, input_specs, is_used, name_of, output_specs
from convcheck.graph.partition import partition
from convcheck.graph.plan import ENGINES, is_marked
from convcheck.plugins import Build
from convcheck.tensors import Tensors


def is_moved(node: Node) -> bool:
    """Tell whether a plan runs this node on another engine."""
    return any(is_marked(node, engine) for engine in ENGINES)


def build_with_fallback(graph: Graph, build: Callable[[Graph], Build]) -> Build:
    """Build each run of unmoved nodes with `build`, and each moved node on its engine, and chain them."""
    split = partition(graph, lambda node: "moved" if is_moved(node) else None, needs_shapes=False)
    steps: list[tuple[list[str], Build]] = []
    for node in split.host.graph:
        if node.name in split.regions:
            part = split.regions[name_of(node)]
            built = build(part)
        else:
            part = cut(split.host, [node], list(filter(is_used, node.outputs)))
            built = evaluators.build_second(part)[1] if is_marked(node, "torch") else evaluators.first().build(part)
        steps.append(([spec.name for spec in input_specs(part)], built))

    def run(inputs: Tensors) -> Tensors:
        values = dict(inputs)
        for input_names, built in steps:
            values |= built.run({name: values[name] for name in input_names})
        return {spec.name: values[spec.name] for spec in output_specs(graph) if spec.name in values}

    builds = [built for _, built in steps]
    return Build(
        run,
        notes=tuple(dict.fromkeys(note for built in builds for note in built.notes)),
        regions=tuple(region for built in builds for region in built.regions),
        proves_nothing=None if split.regions else "the plan has moved every node to another engine",
        fault=next((built.fault for built in builds if built.fault), None),
    )
