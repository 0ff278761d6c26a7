"""From a graph to a running machine, under the options of the `relax` backend."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tvm
from safetensors.numpy import save_file

from convcheck.errors import Unavailable, Unsupported, brief
from convcheck.graph.model import Graph, input_specs, output_specs
from convcheck.plugins import Build, Profiler, RegionCall, Tuning
from convcheck.tensors import Tensors

from . import keeping, profiling, targets, writing
from .importer import import_graph
from .machine import Machine, Program
from .pipeline import compile_kernels, fused, kernels_of, legalized
from .regions import Regions

if TYPE_CHECKING:
    from . import Relax
    from .remote import Board

Ends = tuple[Sequence[str], Sequence[str]]
"""The names of the inputs and of the outputs."""
_SOURCE_SUFFIXES = {"opencl": "cl", "cuda": "cu", "metal": "metal"}


def ends_of(graph: Graph) -> Ends:
    return [spec.name for spec in input_specs(graph)], [spec.name for spec in output_specs(graph)]


@dataclass(frozen=True)
class Compiler:
    how: "Relax"

    @property
    def board(self) -> "Board | None":
        if self.how.address is None:
            return None
        from .remote import Board

        return Board(*self.how.address, self.how.key, bool(self.how.tracker))

    @functools.cached_property
    def target(self) -> tvm.target.Target:
        """Raises `Unavailable`."""
        how, board = self.how, self.board
        if how.target != "llvm":
            return targets.parse_target(how.target, needs_device=board is None)
        if how.mtriple or how.mcpu or how.mattr:
            given = {"kind": "llvm", "mtriple": how.mtriple, "mcpu": how.mcpu, "mattr": [f"+{f}" for f in how.mattr]}
            return targets.parse_target(json.dumps({key: value for key, value in given.items() if value}), False)
        if board is not None:
            from .remote import cpu_of

            if (found := cpu_of(board)) is None:
                raise Unavailable(
                    f"{board} does not say what its CPU is. Name it, as in relax:mtriple=aarch64-linux-gnu"
                )
            return found
        return tvm.target.Target("llvm") if how.pipeline == "stock" else targets.this_cpu()

    def require(self) -> None:
        """A board is first asked when it is needed, since it serves one check at a time."""
        if self.board is None:
            own = str(tvm.target.codegen.llvm_get_system_triple())
            triple = str((self.target.host or self.target).attrs.get("mtriple") or own)
            if triple.partition("-")[0] != own.partition("-")[0]:
                raise Unavailable(
                    f"code for {triple} does not run on this machine. Add :host=ADDRESS:port=N for one that does"
                )

    def build(self, module: tvm.IRModule, ends: Ends, calls: Mapping[str, RegionCall]) -> Build:
        if self.board is None and targets.needs_launcher(self.target):
            from .launcher import Launcher

            return _launched(lambda: Launcher(*self._launches(module, ends)))
        return self.started(*self.compiled(module, ends, lifts=self.board is not None), calls)

    def compiled(self, module: tvm.IRModule, ends: Ends, lifts: bool = False) -> tuple[Program, tuple[str, ...]]:
        """With `lifts`, large weights are arguments and not part of the executable. Also gives notes."""
        target, tuned, weights = self.target, None, list[Any]()
        if self.how.pipeline == "stock" or not targets.is_cpu(target):
            return Program(tvm.compile(module, target=target), *ends, device=target.kind.name), ()
        module = kernels_of(module, target)
        if lifts:
            module, weights = keeping.without_weights(module)
        if self.how.tuning is not None:
            from .tuning import Tuned

            tuned = Tuned(self.how.tuning, target)
        program = Program(compile_kernels(module, target, tuned), *ends, weights)
        return program, () if tuned is None else (
            f"tuned schedules matched {tuned.matched} of {tuned.asked} kernels; the rules made the others",
        )

    def started(self, program: Program, notes: tuple[str, ...], calls: Mapping[str, RegionCall]) -> Build:
        if (board := self.board) is not None:
            from .remote import RemoteMachine

            remote = RemoteMachine(program, board)
            return Build(
                remote.run, (*notes, f"it ran on {board}, compiled for {self._cpu()}"), resident=remote.resident
            )
        with Regions(calls) as regions:
            machine = Machine(program)
        return Build(functools.partial(regions.run, machine.run), notes, resident=machine.resident)

    def write(self, graph: Graph, script: Path, library: Path) -> tuple[Program, tuple[str, ...]]:
        """The library is compiled from the files, so that checking it checks them too."""
        if library.suffix == ".so" and not keeping.can_link():
            raise Unavailable(f"{library.name} cannot be linked without a C++ compiler. Install g++ or clang")
        writing.write_script(import_graph(graph), script)
        if suffix := _SOURCE_SUFFIXES.get(self.target.kind.name):
            from .devices import DeviceCode

            script.with_name(f"kernels.{suffix}").write_text(
                DeviceCode(writing.open_script(script), self.target).source
            )
        program, notes = self.compiled(writing.open_script(script), ends_of(graph))
        program.executable.export_library(str(library))
        return Program(library, *ends_of(graph), device=program.device), (
            *notes,
            f"{library.name} is compiled for {self._cpu()}",
        )

    def write_launches(self, graph: Graph, script: Path) -> Build:
        from . import launcher

        writing.write_script(import_graph(graph), script)
        source, plan, constants = self._launches(writing.open_script(script), ends_of(graph))
        script.with_name("kernels.cl").write_text(source)
        script.with_name("launches.json").write_text(json.dumps(plan))
        save_file(constants, script.with_name("launches.safetensors"))
        script.with_name("run_opencl.py").write_text(Path(launcher.__file__).read_text())
        return _launched(lambda: launcher.Launcher.open(script.parent))

    def profiler(self, graph: Graph, calls: Mapping[str, RegionCall]) -> Profiler:
        if self.board is not None or not targets.is_cpu(self.target):
            raise Unsupported("only kernels on this machine's CPU can be timed one by one")
        imported = import_graph(graph)
        if self.how.pipeline == "stock":
            before = after = tvm.relax.transform.LegalizeOps()(imported.module)
            labels = imported.labels
        else:
            before, labels = legalized(imported.module, self.target, imported.labels)
            after = fused(before, self.target)
        with Regions(calls):
            machine = Machine(self.compiled(imported.module, ends_of(graph))[0])
        return profiling.profiler_of(machine, profiling.nodes_of_calls(before, after, labels))

    def tune(self, graph: Graph, inputs: Tensors, trials: int, folder: Path) -> Tuning:
        from . import tuning

        kernels = kernels_of(import_graph(graph).module, self.target)

        def start(tuned: tuning.Tuned) -> Any:
            return Machine(Program(compile_kernels(kernels, self.target, tuned), *ends_of(graph))).resident(inputs)

        return tuning.tune(kernels, self.target, trials, folder, start)

    def _launches(self, module: tvm.IRModule, ends: Ends) -> tuple[str, dict[str, Any], Tensors]:
        from .devices import DeviceCode

        code = DeviceCode(module, self.target)
        plan, constants = code.launches()
        return code.source, plan | {"input_names": ends[0], "output_names": ends[1]}, constants

    def _cpu(self) -> str:
        facts = (self.target.host or self.target).attrs
        return " ".join(str(facts[key]) for key in ("mtriple", "mcpu") if facts.get(key))


def _launched(start: Any) -> Build:
    import pyopencl

    try:
        launcher = start()
    except pyopencl.RuntimeError as error:
        cause = next(
            (line for line in str(error).splitlines() if "error" in line.lower() and "BUILD_PROGRAM" not in line),
            brief(error),
        )
        raise Unsupported(f"the OpenCL device cannot build the kernels: {cause.strip()[:200]}") from error
    return Build(launcher.run, (f"its kernels ran on {launcher.device}, through pyopencl",), resident=launcher.resident)
