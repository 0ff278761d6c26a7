"""From a graph to a running machine, under the options of the `relax` backend."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tvm

from convcheck.graph.model import Graph, input_specs, output_specs
from convcheck.plugins import Build, Profiler, RegionCall, Tuning
from convcheck.tensors import Tensors

from . import keeping, profiling
from .importer import import_graph
from .machine import Machine, Program, this_cpu
from .pipeline import compile_kernels, fused, kernels_of, legalized
from .regions import Regions

if TYPE_CHECKING:
    from . import Relax


def ends_of(graph: Graph) -> tuple[list[str], list[str]]:
    return [spec.name for spec in input_specs(graph)], [spec.name for spec in output_specs(graph)]


def compiled(
    how: "Relax", module: tvm.IRModule, ends: tuple[Sequence[str], Sequence[str]], lifts: bool = False
) -> tuple[Program, tuple[str, ...]]:
    """With `lifts`, large weights are arguments and not part of the executable. Also gives notes."""
    if how.pipeline == "stock":
        return Program(tvm.compile(module, target="llvm"), *ends), ()
    target, tuned, weights = this_cpu(), None, list[Any]()
    module = kernels_of(module, target)
    if lifts:
        module, weights = keeping.without_weights(module)
    if how.tuning is not None:
        from .tuning import Tuned

        tuned = Tuned(how.tuning, target)
    program = Program(compile_kernels(module, target, tuned), *ends, weights)
    return program, () if tuned is None else (
        f"tuned schedules matched {tuned.matched} of {tuned.asked} kernels; the rules made the others",
    )


def started(program: Program, calls: Mapping[str, RegionCall], notes: tuple[str, ...] = ()) -> Build:
    with Regions(calls) as regions:
        machine = Machine(program)
    return Build(functools.partial(regions.run, machine.run), notes, resident=machine.resident)


def profiler(how: "Relax", graph: Graph, calls: Mapping[str, RegionCall]) -> Profiler:
    imported, target = import_graph(graph), this_cpu()
    if how.pipeline == "stock":
        before = after = tvm.relax.transform.LegalizeOps()(imported.module)
        labels = imported.labels
    else:
        before, labels = legalized(imported.module, target, imported.labels)
        after = fused(before, target)
    with Regions(calls):
        machine = Machine(compiled(how, imported.module, ends_of(graph))[0])
    return profiling.profiler_of(machine, profiling.nodes_of_calls(before, after, labels))


def tune(graph: Graph, inputs: Tensors, trials: int, folder: Path) -> Tuning:
    from . import tuning

    kernels = kernels_of(import_graph(graph).module, target := this_cpu())

    def start(tuned: tuning.Tuned) -> Any:
        return Machine(Program(compile_kernels(kernels, target, tuned), *ends_of(graph))).resident(inputs)

    return tuning.tune(kernels, target, trials, folder, start)
