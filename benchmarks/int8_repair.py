"""`repair` of an int8 model against a greedy search over single layers: the FLOPs left in float, and the builds.

python benchmarks/int8_repair.py
"""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from int8_quality import MODELS, first_outputs, snr_db
from quantized_ports.by_onnx_runtime import export
from quantized_ports.torch_models import MODELS as SMALL_MODELS

import convcheck
from convcheck.commands.convert import write_conversion
from convcheck.evaluators import evaluate_constants
from convcheck.graph import storage
from convcheck.graph.finish import finish
from convcheck.graph.model import name_of
from convcheck.graph.origin import Origin
from convcheck.graph.pin import pin
from convcheck.graph.plan import Plan, Remedy, marked
from convcheck.graph.quantized.int8 import places_in, ready_for_int8, with_int8
from convcheck.graph.work import flops_of
from convcheck.progress import Progress
from convcheck.tensors import Tensors, shapes_of

_BACKEND = "onnx:precision=int8"
_BUILDS_OF_A_ROUND = 3
"""The backend, the study's simulation, and its run for the sketches."""
_BUILDS_AT_THE_START = 3
"""Calibration, the float32 twin and the graph check."""


def _with_outliers(folder: Path) -> tuple[Path, list[Tensors]]:
    """Scale a channel up in two layers of the digits transformer, and down in the next, which changes no result."""
    trained = SMALL_MODELS["digits transformer"]()
    module = copy.deepcopy(trained.module)
    with torch.no_grad():
        for before, after in (("value", "mix"), ("up.0", "down")):
            for parameter in module.get_submodule(before).parameters():
                parameter[0] *= 100
            module.get_parameter(f"{after}.weight")[:, 0] /= 100
    return export(module, trained.images[:1], folder / "float.onnx"), [{"x": trained.images[at::8]} for at in range(8)]


def _cases(folder: Path) -> Iterator[tuple[str, Path, list[Tensors], float]]:
    yield "digits transformer with outliers", *_with_outliers(folder), 32.0
    source, samples = MODELS["MiniLM"](folder)
    yield "MiniLM", source, samples[:4], 15.0
    source, samples = MODELS["ResNet-18"](folder)
    yield "ResNet-18", source, samples[:4], 34.0


def _greedy(source: Path, samples: list[Tensors], plan: Plan, gate: float) -> tuple[set[str], int]:
    """Keep the layer in float that helps the most, until the gate holds. Each trial is a build."""
    graph = ready_for_int8(finish(storage.load(source), lambda _: Origin()), evaluate_constants)
    layers = list(dict.fromkeys(name_of(place.node) for place in places_in(graph)))

    expected = first_outputs(graph, samples)

    def snr_with(floats: set[str]) -> float:
        trial = plan.model_copy(update={"steps": (Remedy(action="float32", nodes=tuple(floats)),)})
        return snr_db(with_int8(marked(graph, trial), dict(plan.ranges)), samples, expected)

    kept: set[str] = set()
    snr, builds = snr_with(kept), 1
    while snr < gate:
        trials = [(snr_with(kept | {layer}), layer) for layer in layers if layer not in kept]
        snr, best = max(trials)
        kept.add(best)
        builds += len(trials)
    return kept, builds


def _counting(rounds: list[str]) -> Progress:
    def progress(text: str) -> None:
        if text.startswith("building"):
            rounds.append(text)

    return progress


def _row(name: str, source: Path, samples: list[Tensors], gate: float, folder: Path) -> list[str]:
    rounds: list[str] = []
    plan = convcheck.repair(source, _BACKEND, samples, min_snr=gate, progress=_counting(rounds)).plan
    assert plan is not None
    write_conversion(source, _BACKEND, samples[:1], plan=plan, out=folder / "repaired")
    expected = first_outputs(storage.load(source), samples)
    assert snr_db(storage.load(folder / "repaired" / "model.onnx"), samples, expected) >= gate
    greedy, greedy_builds = _greedy(source, samples, plan, gate)
    pinned = pin(finish(storage.load(source), lambda _: Origin()), shapes_of(samples[0]), evaluate_constants)
    flops = {name_of(node): flops_of(node) for node in pinned.graph}
    sets = (plan.nodes("float32"), greedy)
    shares = [f"{sum(flops[layer] for layer in kept) / sum(flops.values()):.1%} ({len(kept)})" for kept in sets]
    builds = _BUILDS_AT_THE_START + _BUILDS_OF_A_ROUND * len(rounds)
    return [name, f"{gate:g} dB", *shares, f"{len(rounds)} ({builds})", str(greedy_builds)]


def main() -> None:
    columns = ("gate", "FLOPs in float (layers)", "greedy's", "builds (with ONNX Runtime's sessions)", "greedy's")
    print(f"| Model | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    with tempfile.TemporaryDirectory() as folder:
        for case in _cases(Path(folder)):
            print(f"| {' | '.join(_row(*case, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
