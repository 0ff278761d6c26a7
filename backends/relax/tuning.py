"""MetaSchedule over the default pipeline's kernels. A schedule is used only where it has beaten the rules."""

import itertools
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from convcheck.errors import brief
from convcheck.files import write_whole
from convcheck.plugins import Tuning

from .pipeline import functions
from .pipeline.processor import Processor
from .pipeline.schedules import scheduled

WINNERS = "winners.json"
_MARGIN = 0.95
"""A schedule must take at most this share of the rules' time, so that noise does not choose."""
_TRIALS_AT_ONCE = 8
_LEAST_SHARE = 0.005
"""Of the model's time, for a kernel to be worth any trials."""


class Tuned:
    """Gives a kernel under its winning schedule, and counts."""

    def __init__(self, folder: Path, target: tvm.target.Target, winners: dict[str, Any] | None = None) -> None:
        self._target, self.matched, self.asked = target, 0, 0
        self._winners = json.loads((folder / WINNERS).read_text()) if winners is None else winners

    def __call__(self, kernel: tirx.PrimFunc) -> tirx.PrimFunc | None:
        self.asked += 1
        if (trace := self._winners.get(_key(kernel, self._target))) is None:
            return None
        self.matched += 1
        return _replayed(kernel, trace).with_attrs(dict(kernel.attrs))


def _alone(kernel: tirx.PrimFunc) -> tvm.IRModule:
    return tvm.IRModule(
        {"main": tirx.PrimFunc(kernel.params, kernel.body).with_attrs({**kernel.attrs, "global_symbol": "main"})}
    )


def _key(kernel: tirx.PrimFunc, target: tvm.target.Target) -> str:
    return f"{target.attrs.get('mcpu')}-{tvm_ffi.structural_hash(_alone(kernel)['main']):x}"


def _replayed(kernel: tirx.PrimFunc, trace: Any) -> tirx.PrimFunc:
    schedule = tvm.s_tir.Schedule(_alone(kernel))
    tvm.s_tir.Trace.apply_json_to_schedule(trace, schedule)
    return schedule.mod["main"].without_attr("global_symbol")


def tune(
    kernels: tvm.IRModule,
    target: tvm.target.Target,
    trials: int,
    folder: Path,
    start: Callable[[Tuned], Callable[[], Any]],
) -> Tuning:
    """`start` compiles the whole model, and gives what runs it."""
    target = tvm.target.Target({**target.export(), "num-cores": tvm.runtime.num_threads()})
    calls = Counter(
        b.value.args[0]
        for block in kernels["main"].body.blocks
        for b in block.bindings
        if isinstance(b.value, relax.Call) and b.value.args
    )
    # Random indices could lead outside a table.
    own = {n: f for n, f in kernels.functions_items() if calls[n] and all("float" in str(p.ty.dtype) for p in f.params)}
    by_rules = {name: _Timed(scheduled(kernel, Processor.of(target)), target) for name, kernel in own.items()}
    costs = {name: calls[name] * timed.seconds() for name, timed in by_rules.items()}
    chosen = sorted((n for n in own if costs[n] >= _LEAST_SHARE * sum(costs.values())), key=lambda name: -costs[name])
    database = _open_database(folder)
    earlier = len(database)
    # The kernels with the fewest trials for their cost come first, so that short runs add up.
    counts = {n: len(database.get_top_k(database.commit_workload(_alone(own[n])), 1 << 20)) for n in chosen}
    turns = sorted(chosen, key=lambda name: (counts[name] + 1) / costs[name])
    tasks = [
        ms.TuneContext(
            _alone(own[name]),
            target=target,
            space_generator="post-order-apply",
            task_name=name.name_hint,
            rand_state=earlier + number + 1,
            search_strategy=ms.search_strategy.EvolutionarySearch(
                population_size=64, init_min_unmeasured=16, genetic_num_iters=2
            ),
        )
        for number, name in enumerate(turns)
    ]
    if tasks:
        built: dict[str, _Timed] = {}
        ms.tune_tasks(
            tasks=tasks,
            task_weights=[float(calls[name]) for name in turns],
            work_dir=str(folder),
            max_trials_global=trials,
            num_trials_per_iter=min(trials, _TRIALS_AT_ONCE),
            builder=_Builder(built),
            runner=_Runner(built),
            database=database,
            measure_callbacks=[ms.measure_callback.AddToDatabase(), ms.measure_callback.UpdateCostModel()],
        )
    winners: dict[str, Any] = {}
    for name in chosen:
        for key, trace in best_of(folder, own[name], target, database).items():
            rules, found = _race(by_rules[name].run, _Timed(_replayed(own[name], trace), target).run)
            winners |= {key: trace} if found <= _MARGIN * rules else {}
    rules, tuned = _race(start(Tuned(folder, target, {})), start(Tuned(folder, target, winners)))
    winners, tuned = (winners, tuned) if winners and tuned < rules else ({}, rules)
    others = json.loads((folder / WINNERS).read_text()) if (folder / WINNERS).exists() else {}
    stale = {_key(kernel, target) for kernel in own.values()}
    write_whole(
        folder / WINNERS, json.dumps({key: trace for key, trace in others.items() if key not in stale} | winners)
    )
    return Tuning(folder, len(database) - earlier, len(database), len(own), len(winners), 1000 * rules, 1000 * tuned)


def best_of(folder: Path, kernel: tirx.PrimFunc, target: tvm.target.Target, database: Any = None) -> dict[str, Any]:
    """The fastest schedule that was tried, if any, as an entry for the winners' file."""
    database = _open_database(folder) if database is None else database
    record = database.query_tuning_record(_alone(kernel), target, "main")
    return (
        {} if record is None else {_key(kernel, target): json.loads(json.dumps(record.trace.as_json(), default=_plain))}
    )


def _plain(value: Any) -> Any:
    return value.value if hasattr(value, "value") else list(value)


def _open_database(folder: Path) -> ms.Database:
    """A run that was killed may have left half a line."""
    for path in folder.glob("database_*.json"):
        if not (text := path.read_text()).endswith("\n"):
            write_whole(path, text[: text.rfind("\n") + 1])
    return ms.database.JSONDatabase(work_dir=str(folder))


def _race(*runs: Callable[[], Any]) -> list[float]:
    """The median seconds of each, taken in turns so that a change of load meets all alike."""
    times: list[list[float]] = [[] for _ in runs]
    end = time.perf_counter() + 0.2
    while len(times[0]) < 9 or time.perf_counter() < end:
        for run, own in zip(runs, times, strict=True):
            begin = time.perf_counter()
            run()
            own.append(time.perf_counter() - begin)
    return list(map(statistics.median, times))


class _Timed:
    def __init__(self, kernel: tirx.PrimFunc, target: tvm.target.Target) -> None:
        self._library, random = tirx.build(_alone(kernel), target, functions.PIPELINE), np.random.default_rng(0)
        self._arguments = [
            tvm.runtime.tensor(random.uniform(0.5, 1, [int(n) for n in p.ty.shape]).astype(str(p.ty.dtype)))
            for p in kernel.params
        ]

    def run(self) -> None:
        self._library["main"](*self._arguments)

    def seconds(self) -> float:
        return float(
            self._library.time_evaluator("main", tvm.cpu(), number=1, repeat=3, min_repeat_ms=5)(
                *self._arguments
            ).median
        )


# TVM's own builder and runner start processes, whose imports take longer than their limits. This is a worker already.
@derived_object
class _Builder(ms.builder.PyBuilder):  # type: ignore[misc]
    def __init__(self, built: dict[str, _Timed]) -> None:
        self._built, self._numbers = built, itertools.count()

    def build(self, candidates: Sequence[Any]) -> list[Any]:
        return list(map(self._one, candidates))

    def _one(self, candidate: Any) -> Any:
        try:
            self._built[name := str(next(self._numbers))] = _Timed(candidate.mod["main"], candidate.target)
        except Exception as error:
            return ms.builder.BuilderResult(None, brief(error))
        return ms.builder.BuilderResult(name, None)


@derived_object
class _Done(ms.runner.PyRunnerFuture):  # type: ignore[misc]
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def done(self) -> bool:
        return True

    def result(self) -> Any:
        return ms.runner.RunnerResult([self._seconds], None)


@derived_object
class _Runner(ms.runner.PyRunner):  # type: ignore[misc]
    def __init__(self, built: dict[str, _Timed]) -> None:
        self._built = built

    def run(self, candidates: Sequence[Any]) -> list[Any]:
        return [_Done(self._built.pop(str(candidate.artifact_path)).seconds()) for candidate in candidates]
