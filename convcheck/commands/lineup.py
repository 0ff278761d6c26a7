"""Which checks a comparison makes."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from convcheck.errors import CheckStopped, Unavailable, UsageError
from convcheck.graph.model import fresh_name
from convcheck.plugins import LoadOptions
from convcheck.results import GRAPH_CHECK, Check
from convcheck.run.backends import GRAPH_SPEC, make_backend
from convcheck.run.contenders import BackendContender, Contender, PortContender
from convcheck.run.crew import Crew
from convcheck.run.offload import Offload
from convcheck.run.sources import identify
from convcheck.run.spec import Spec


def line_up(
    specs: Sequence[Spec], ports: Iterable[object], trust_code: bool, renamed: Mapping[str, str]
) -> list[Contender]:
    """With no backend there is no `graph` check: our exporter's trouble must not fail the user's port."""
    contenders: list[Contender] = [
        BackendContender(spec, make_backend(spec)) for spec in ([GRAPH_SPEC, *specs] if specs else [])
    ]
    for port in ports:
        model = identify(port, LoadOptions(trust_code))
        name = fresh_name(model.label, [GRAPH_CHECK, *(contender.name for contender in contenders)])
        contenders.append(PortContender(name, model, dict(renamed)))
    if not contenders:
        raise UsageError("there is nothing to compare with. Name a backend with --backends, or a port with --against.")
    return contenders


def add_simulations(contenders: list[Contender], crew: Crew) -> dict[str, str]:
    """Follow each accelerator that cannot run here with its simulation. Gives each one's stand-in by name."""
    stand_ins = {}
    for contender in list(contenders):
        if (
            not isinstance(contender, BackendContender)
            or not isinstance(contender.backend, Offload)
            or contender.simulated
        ):
            continue
        contender.start(crew)
        try:
            contender.wait_for_start()
        except CheckStopped as error:
            contender.stop(error)
        if isinstance(contender.stopped, Unavailable):
            backend = dataclasses.replace(contender.backend, simulate=True)
            twins = (c for c in contenders if isinstance(c, BackendContender) and c.backend == backend)
            twin = next(twins, None)
            if twin is None:
                spec = Spec(
                    f"{contender.name}:simulate", contender.spec.name, contender.spec.options | {"simulate": True}
                )
                twin = BackendContender(spec, backend)
                contenders.insert(contenders.index(contender) + 1, twin)
            stand_ins[contender.name] = twin.name
    return stand_ins


def point_to_stand_in(check: Check, stand_in: str | None) -> Check:
    if stand_in is None:
        return check
    instead = (
        f"Checked instead, as '{stand_in}': the partition and the host module, with the regions simulated on the CPU"
    )
    return dataclasses.replace(check, message=f"{check.message}. {instead}")
