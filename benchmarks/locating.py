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

from convcheck.build.backends import GRAPH_SPEC, make_backend
from convcheck.build.spec import parse_spec
from convcheck.cache import Cache
from convcheck.engine.candidates import BackendCandidate
from convcheck.engine.envelopes import Envelopes
from convcheck.locate import builds
from convcheck.locate.outcome import Outcome
from convcheck.locate.parts import Cutter
from convcheck.locate.runner import SubgraphRunner
from convcheck.plugins import LoadOptions
from convcheck.sources.client import SourceClient
from convcheck.sources.identify import identify
from convcheck.sources.translations import Translation, Translations
from convcheck.workers.pool import WorkerPool

_BACKEND = f'"{Path(__file__).with_name("planted.py")}":Planted'
_SUBJECTS: dict[str, Callable[[], Subject]] = {
    "ResNet-50": lambda: Subject(resnet(50), [{"x": photographs(1)[0]}]),
    "MiniLM": minilm,
}


def study(subject: Subject, count: int, pool: WorkerPool) -> str:
    source, inputs = SourceClient(identify(subject.model, LoadOptions()), pool), subject.samples[-1]
    source.load()
    translations = Translations(source, pool.scratch, Cache(None))
    made = translations.graph_for(inputs)
    assert isinstance(made, Translation)
    lab = SubgraphRunner(
        pool, Envelopes(pool, translations), BackendCandidate(GRAPH_SPEC, make_backend(GRAPH_SPEC)), 1e6
    )
    cutter, random = Cutter(made.graph), np.random.default_rng(0)
    values, nodes = lab.trace(cutter, inputs), cutter.live_nodes()
    located, sizes = 0, list[list[int]]()
    while len(sizes) < count:
        node, fault, seed = (
            nodes[random.integers(len(nodes))],
            str(random.choice(list(FAULTS))),
            int(random.integers(1 << 30)),
        )
        if not FAULTS[fault](made.graph.clone().graph.node(str(node.name)), np.random.default_rng(seed)):
            continue
        spec, outcome = parse_spec(f'{_BACKEND}:node="{node.name}":fault={fault}:seed={seed}'), Outcome()
        suspect = builds.Suspect(lab, spec, None, cutter, values)
        if suspect.probe(nodes).status != "fail":
            continue
        lab.builds.clear()
        assert builds.on_a_trivial_graph(lab, spec).status == "pass"
        builds.locate_in_backend(suspect, "fail", outcome)
        is_found = [culprit.nodes for culprit, _ in outcome.culprits] == [(node.name,)]
        print(
            f"  {fault} at {node.name}: {'located' if is_found else outcome}, {len(lab.builds)} builds"[:600],
            flush=True,
        )
        located, sizes = located + is_found, [*sizes, list(lab.builds)]
    small = statistics.fmean(size <= len(nodes) / 4 for own in sizes for size in own)
    return f"{len(nodes)} | {located} of {count} | {statistics.median(map(len, sizes)):g} | {small:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--match", default="", help="only the models whose names match")
    arguments, rows = parser.parse_args(), []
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
