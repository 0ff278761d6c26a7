"""`compare` and `assert_equivalent`."""

import platform
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from convcheck.commands import options
from convcheck.commands.lineup import add_simulations, line_up, point_to_stand_in
from convcheck.commands.options import Inputs, Location
from convcheck.data.sample import Sample
from convcheck.data.streams import spooled
from convcheck.defaults import TIMEOUT
from convcheck.files import make_folder
from convcheck.graph.model import weight_bytes
from convcheck.judge.gauge import Gauge
from convcheck.judge.tally import Tally
from convcheck.judge.verdict import conclude
from convcheck.plugins import Description
from convcheck.results import Report
from convcheck.run import memory, registry
from convcheck.run.comparison import Comparison, Progress
from convcheck.run.contenders import BackendContender, Contender
from convcheck.run.crew import Crew
from convcheck.run.envelopes import Envelopes
from convcheck.run.feeding import choose_samples
from convcheck.run.sources import OpenSource, identify
from convcheck.run.stopwatch import Stopwatch
from convcheck.run.translations import Translation, Translations
from convcheck.tensors import specs_of

DEFAULT_BACKENDS = ("relax", "torch")

_CORE_LIBRARIES = ("convcheck", "numpy", "onnx", "onnx-ir", "onnxruntime", "torch")


def compare(
    model: Any,
    data: Any = None,
    backends: str | Iterable[str] | None = None,
    against: Any = None,
    *,
    inputs: Inputs = (),
    samples: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    map: Mapping[str, str] | None = None,
    weights: Location | None = None,
    trust_code: bool = False,
    timeout: float = TIMEOUT,
    out: Location | None = None,
    progress: Progress | None = None,
) -> Report:
    """Run `model`, each of `backends` and each port in `against` on the same samples, and judge their outputs.

    The arguments are the command line's options. Nothing is written unless `out` names a folder, and nothing
    is printed: `progress` gets a line at each step. Bad usage or input raises `UsageError`.
    """
    ports = [] if against is None else list(against) if isinstance(against, list | tuple) else [against]
    specs = options.specs_of_backends(backends if backends is not None else () if ports else DEFAULT_BACKENDS)
    contenders = line_up(specs, ports, trust_code, map or {})
    identified = identify(model, options.load_options(trust_code, weights))
    feeding = options.feeding_of(data, inputs, samples, batch_size, seed)
    tolerance = options.tolerance_of(atol, rtol)
    tell = progress or (lambda _: None)
    stopwatch = Stopwatch()
    if out is not None:
        make_folder(Path(out))

    with stopwatch.timing("total"), Crew(options.checked_timeout(timeout)) as crew:
        tell(f"loading {identified.label}")
        source = OpenSource(identified, crew)
        translations = Translations(source, crew.scratch)
        for contender in contenders[: memory.checks_at_once(0)]:
            contender.start(crew)
        gauge = Gauge(None if tolerance else Envelopes(crew, translations).make, tolerance)
        with stopwatch.timing("load"):
            description = source.load()
        stand_ins = add_simulations(contenders, crew)
        tell("translating it")
        with stopwatch.timing("translate"):
            first, dataset = choose_samples(feeding, source, translations)
            comparison = Comparison(crew, source, translations, stopwatch, tell)
            comparison.reference(first)  # Inputs that the model refuses are the user's to mend, not an exporter's.
            turns = _turns(contenders, first, translations if specs else None)
        if len(turns) > 1:
            dataset = spooled(dataset, crew.scratch / "samples")
        tallies = {contender: Tally(gauge) for contender in contenders}
        for turn in turns:
            comparison.run(dataset, {contender: tallies[contender] for contender in turn})
        log = crew.log_tail()

    checks = (
        point_to_stand_in(conclude(c.blank_check(), tally, c.stopped, _doubt(c, description)), stand_ins.get(c.name))
        for c, tally in tallies.items()
    )
    libraries = [*_CORE_LIBRARIES, *description.libraries, *(name for c in contenders for name in c.libraries)]
    report = Report(
        model=identified.label,
        kind=description.kind,
        reference=description.framework,
        data=dataset.description,
        inputs=tuple(str(spec) for spec in specs_of(first.inputs)),
        checks=tuple(checks),
        notes=(*description.notes, *dataset.notes),
        durations_s=stopwatch.seconds,
        versions={"python": platform.python_version(), **registry.versions(libraries)},
        log=log,
    )
    if out is not None:
        report.save(out)
    return report


def assert_equivalent(model: Any, port: Any, data: Any = None, **arguments: Any) -> Report:
    """Raise `AssertionError`, with the summary of the differences, unless `port` passes against `model`."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    report = compare(model, data, against=[port], **arguments)
    if not report.passed:
        raise AssertionError(f"{report.headline}\n{report}")
    return report


def _turns(contenders: list[Contender], first: Sample, translations: Translations | None) -> list[list[Contender]]:
    """As many side by side as the memory holds. Live ports take none of their own."""
    translation = translations.graph_for(first.inputs) if translations else None
    at_once = memory.checks_at_once(weight_bytes(translation.graph) if isinstance(translation, Translation) else 0)
    in_workers = [c for c in contenders if not c.runs_here and c.stopped is None]
    turns = [in_workers[start : start + at_once] for start in range(0, len(in_workers), at_once)] or [[]]
    turns[0] += [contender for contender in contenders if contender.runs_here]
    return turns


def _doubt(contender: Contender, source: Description) -> str | None:
    if isinstance(contender, BackendContender) and contender.spec.name == source.stand_in:
        return "this backend computed the reference too, so it was compared with itself"
    return contender.facts.proves_nothing
