"""How often a fault that is planted at random is located, and with how many builds.

python benchmarks/locating.py [--faults N] [--match REGEX]

A fault that does not make the whole model fail is drawn again. The two builds before the search are counted too.
"""

import argparse
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
from planted import FAULTS
from studied import Subject, minilm, photographs, resnet

from convcheck.build.backends import GRAPH_SPEC
from convcheck.build.client import BuilderClient
from convcheck.build.spec import Spec, parse_spec
from convcheck.cache import Cache
from convcheck.engine.envelopes import Envelopes
from convcheck.graph.model import Graph, Node
from convcheck.locate.culprits import find_culprits, probe_trivial_graph
from convcheck.locate.outcome import Outcome
from convcheck.locate.parts import Cutter
from convcheck.locate.runner import SubgraphRunner
from convcheck.locate.suspect import Suspect
from convcheck.plugins import LoadOptions
from convcheck.sources.identify import identify
from convcheck.sources.opening import load_source
from convcheck.workers.pool import WorkerPool

_BACKEND = f'"{Path(__file__).with_name("planted.py")}":Planted'
_SUBJECTS: dict[str, Callable[[], Subject]] = {
    "ResNet-50": lambda: Subject(resnet(50), [{"x": photographs(1)[0]}]),
    "MiniLM": minilm,
}


def plant(graph: Graph, node: Node, random: np.random.Generator) -> Spec | None:
    """Draw a fault for this node. Return the backend that has it, or None if the node cannot have that fault."""
    fault = str(random.choice(list(FAULTS)))
    seed = int(random.integers(1 << 30))
    if not FAULTS[fault](graph.clone().graph.node(str(node.name)), np.random.default_rng(seed)):
        return None
    return parse_spec(f'{_BACKEND}:node="{node.name}":fault={fault}:seed={seed}')


def study(subject: Subject, count: int, pool: WorkerPool) -> str:
    """Plant and locate `count` faults, one at a time. Return the cells of the model's row."""
    _, translations = load_source(pool, identify(subject.model, LoadOptions()), Cache(None))
    inputs = subject.samples[-1]
    graph = translations.graph_for(inputs).graph
    runner = SubgraphRunner(pool, Envelopes(pool), BuilderClient(GRAPH_SPEC), seconds=1e6)
    cutter = Cutter(graph)
    values = runner.trace(cutter, inputs)
    nodes = cutter.live_nodes()
    random = np.random.default_rng(0)
    located = 0
    build_sizes: list[list[int]] = []
    while len(build_sizes) < count:
        node = nodes[random.integers(len(nodes))]
        spec = plant(graph, node, random)
        if spec is None:
            continue
        suspect = Suspect(runner, spec, None, cutter, values)
        if suspect.probe(nodes).status != "fail":
            continue
        runner.builds.clear()
        assert probe_trivial_graph(runner, spec).status == "pass"
        outcome = Outcome()
        find_culprits(suspect, "fail", outcome)
        is_located = [culprit.nodes for culprit, _ in outcome.culprits] == [(node.name,)]
        result = "located" if is_located else outcome
        print(f"  {spec.options['fault']} at {node.name}: {result}, {len(runner.builds)} builds"[:600], flush=True)
        if is_located:
            located += 1
        build_sizes.append(list(runner.builds))
    small = statistics.fmean(size <= len(nodes) / 4 for sizes in build_sizes for size in sizes)
    return f"{len(nodes)} | {located} of {count} | {statistics.median(map(len, build_sizes)):g} | {small:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--match", default="", help="only the models whose names match")
    arguments = parser.parse_args()
    rows = []
    for name, make in _SUBJECTS.items():
        if re.search(arguments.match, name):
            with WorkerPool(600) as pool:
                rows.append(f"| {name} | {study(make(), arguments.faults, pool)} |")
    print(
        "| Model | Nodes | Located exactly | Median builds | Builds of a quarter or less |",
        "|---|--:|--:|--:|--:|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
