"""Which checks a comparison makes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import cast, get_args

from convcheck.build.backends import GRAPH_SPEC, PRECISION, make_backend, precision_of
from convcheck.build.offload import Offload
from convcheck.build.spec import Spec, parse_spec
from convcheck.commands.options import Job
from convcheck.engine.candidates import BackendCandidate, Candidate, PortCandidate
from convcheck.errors import CheckStopped, Unavailable, UsageError, listing
from convcheck.graph.model import Graph, fresh_name, weight_bytes
from convcheck.graph.narrowing import LOW_PRECISIONS, Precision
from convcheck.plugins import LoadOptions
from convcheck.results import GRAPH_CHECK, Check
from convcheck.sources.identify import identify
from convcheck.workers import memory
from convcheck.workers.pool import WorkerPool


def line_up(
    job: Job,
    specs: Sequence[Spec],
    ports: Sequence[object] = (),
    precision: str | None = None,
    renamed: Mapping[str, str] | None = None,
) -> list[Candidate]:
    """With no backend there is no `graph` check: our exporter's trouble must not fail the user's port."""
    plan, specs = job.plan, list(map(job.spec, specs))
    candidates: list[Candidate] = [BackendCandidate(spec, make_backend(spec)) for spec in _with_companions(specs)]
    if plan is not None:
        planned = [
            c
            for c in candidates
            if isinstance(c, BackendCandidate) and _family(c.spec) == _family(job.spec(parse_spec(plan.backend)))
        ]
        if not planned:
            raise UsageError(
                f"the plan is for the backend '{plan.backend}', which this run lacks. Name it, or leave --plan out."
            )
        for candidate in planned:
            candidate.plan = plan
    if precision is not None and (precision not in get_args(Precision) or not ports):
        raise UsageError(
            f"--precision says what the ports of --against compute in: {listing(get_args(Precision))}. "
            "For a backend, write relax:precision=fp16."
        )
    for port in ports:
        model = identify(port, LoadOptions(job.model.options.trust_code))
        name = fresh_name(model.label, [GRAPH_CHECK, *(candidate.name for candidate in candidates)])
        candidates.append(PortCandidate(name, model, cast(Precision, precision or "fp32"), dict(renamed or {})))
    if not candidates:
        raise UsageError("there is nothing to compare with. Name a backend with --backends, or a port with --against.")
    return candidates


def _family(spec: Spec) -> object:
    """A plan also serves its backend's float32 companion, and its simulation."""
    return (
        spec.absolute().partition(":")[0],
        spec.name.rpartition(":")[2],
        spec.without("simulate").without(PRECISION).options,
    )


def _with_companions(specs: Sequence[Spec]) -> list[Spec]:
    """Low precision hides faults, so the same backend is checked in float32 too."""
    full = [GRAPH_SPEC] if specs else []
    settled = [(make_backend(spec), precision_of(spec)) for spec in specs]
    for spec in specs:
        full.append(spec)
        if precision_of(spec) in LOW_PRECISIONS and (twin := (make_backend(spec), "fp32")) not in settled:
            settled.append((twin[0], "fp32"))
            full.append(spec.without(PRECISION))
    return list({spec.text: spec for spec in full}.values())


def check_map(renamed: Mapping[str, str], names: Sequence[str]) -> None:
    for name in renamed.keys() - set(names):
        raise UsageError(f"--map names '{name}', which the model lacks. On the left go its own: {listing(names, 20)}.")


def in_turns(candidates: Sequence[Candidate], graph: Graph | None) -> list[list[Candidate]]:
    """As many side by side as the memory holds. Live ports take none of their own."""
    at_once = memory.checks_at_once(weight_bytes(graph) if graph else 0)
    in_workers = [c for c in candidates if not c.runs_here and c.stopped is None]
    turns: list[list[Candidate]] = [[]]
    for candidate in in_workers:
        own = _exclusive(candidate)
        turn = next((t for t in turns if len(t) < at_once and not (own and own in map(_exclusive, t))), None)
        turns.append([candidate]) if turn is None else turn.append(candidate)
    turns[0] += [candidate for candidate in candidates if candidate.runs_here]
    return turns


def _exclusive(candidate: Candidate) -> object:
    return candidate.backend.exclusive if isinstance(candidate, BackendCandidate) else None


def add_simulations(candidates: list[Candidate], pool: WorkerPool) -> dict[str, str]:
    """Follow each accelerator that cannot run here with its simulation. Gives each one's stand-in by name."""
    stand_ins = {}
    for candidate in list(candidates):
        if (
            not isinstance(candidate, BackendCandidate)
            or not isinstance(candidate.backend, Offload)
            or candidate.simulated
        ):
            continue
        candidate.start(pool)
        try:
            candidate.wait_for_start()
        except CheckStopped as error:
            candidate.stop(error)
        if isinstance(candidate.stopped, Unavailable):
            backend = dataclasses.replace(candidate.backend, simulate=True)
            twins = (
                c
                for c in candidates
                if isinstance(c, BackendCandidate)
                and (c.backend, precision_of(c.spec)) == (backend, precision_of(candidate.spec))
            )
            twin = next(twins, None)
            if twin is None:
                spec = Spec(
                    f"{candidate.name}:simulate", candidate.spec.name, candidate.spec.options | {"simulate": True}
                )
                twin = BackendCandidate(spec, backend)
                twin.folder, twin.plan = candidate.folder, candidate.plan
                candidates.insert(candidates.index(candidate) + 1, twin)
            stand_ins[candidate.name] = twin.name
    return stand_ins


def point_to_stand_in(check: Check, stand_in: str | None) -> Check:
    if stand_in is None:
        return check
    instead = (
        f"Checked instead, as '{stand_in}': the partition and the host module, with the regions simulated on the CPU"
    )
    return dataclasses.replace(check, message=f"{check.message}. {instead}")
