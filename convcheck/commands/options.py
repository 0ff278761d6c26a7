"""The arguments that the commands share, checked before any framework is imported."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, cast

from convcheck.build.spec import Spec, parse_specs
from convcheck.cache import Cache
from convcheck.config import Bounds, Config, override, read_config
from convcheck.data.reading import Data, reader_of
from convcheck.data.shapes import parse_input
from convcheck.defaults import LOCATE_TIME, TIMEOUT
from convcheck.errors import UsageError, suggestion
from convcheck.files import require_readable
from convcheck.graph.plan import Plan, read_plan
from convcheck.judge.allowance import Tolerance
from convcheck.judge.rules import Rules
from convcheck.judge.task import Task
from convcheck.locate.locator import LocateOptions
from convcheck.plugins import LoadOptions
from convcheck.sources.identify import Model, identify
from convcheck.sources.samples import SampleOptions
from convcheck.tensors import TensorSpec, spell_shape
from convcheck.user_code import split_reference

Location = str | os.PathLike[str]


class Shared(TypedDict, total=False):
    """Each is the command line's option of the same name."""

    inputs: str | Iterable[str] | Mapping[str, tuple[int, ...]]
    samples: int | None
    batch_size: int | None
    seed: int
    preprocess: str | Mapping[str, Any] | None
    """A preset's name, or the keys of the config's `[images]`."""
    labels: Location | None
    expected: Location | None
    config: Location | None
    weights: Location | None
    trust_code: bool
    timeout: float
    cache: bool
    command: str
    """For the report: what repeats the run."""
    training: bool
    signature: str | None
    outputs: str | Iterable[str] | None


class Judging(Shared, total=False):
    """Those of the commands that judge outputs."""

    atol: float | None
    rtol: float | None
    any_order: str | Iterable[str] | None
    max_accuracy_drop: float | str | None
    plan: Location | Plan | None
    locate: bool
    locate_time: float
    layers: bool
    dump: str | Iterable[str] | None
    reproduce: str | Iterable[str] | None


@dataclass(frozen=True)
class Job:
    model: Model
    feeding: SampleOptions
    config: Config
    rules: Rules
    timeout: float
    notes: tuple[str, ...]
    wishes: LocateOptions
    plan: Plan | None
    cache: Cache
    command: str
    arguments: tuple[str, ...]
    """As they are written in a call, with `data` first."""

    def spec(self, spec: Spec) -> Spec:
        """With a target that the config describes spelled out."""
        table = self.config.targets.get(str(spec.options.get("target")))
        return spec if table is None else Spec(spec.text, spec.name, spec.options | {"target": json.dumps(table)})


def job_of(model: Any, data: Any, arguments: Shared, known: type = Judging) -> Job:
    shared = cast(Judging, arguments)
    for name in shared.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{name}'.{suggestion(name, known.__annotations__)}")
    timeout, weights, config_path = shared.get("timeout", TIMEOUT), _path(shared.get("weights")), shared.get("config")
    if not timeout > 0:
        raise UsageError(f"--timeout cannot be {timeout}. Give a positive number of seconds.")
    if weights is not None:
        require_readable(weights, "--weights")
    loading = LoadOptions(
        shared.get("trust_code", False),
        weights,
        shared.get("training", False),
        shared.get("signature"),
        tuple(spec.name for spec in _inputs(shared) if spec.name),
        tuple(names_of(shared.get("outputs"))),
    )
    identified = identify(model, loading)
    config = Config() if config_path is None else read_config(Path(config_path))
    notes = () if config_path is None else (f"settings from {config_path}",)
    named = (tuple(names_of(shared.get(key))) for key in ("dump", "reproduce"))  # type: ignore[arg-type]
    wishes = LocateOptions(
        shared.get("locate", True), shared.get("locate_time", LOCATE_TIME), shared.get("layers", False), *named
    )
    if not wishes.seconds > 0:
        raise UsageError(f"--locate-time cannot be {wishes.seconds}. Give a positive number of seconds.")
    plan = given if (given := shared.get("plan")) is None or isinstance(given, Plan) else read_plan(Path(given))
    return Job(
        identified,
        _feeding(data, shared, config),
        config,
        _rules(config, shared),
        timeout,
        notes,
        wishes,
        plan,
        Cache.of(shared.get("cache", True)),
        shared.get("command", ""),
        (
            _spelled(data) if data is None or isinstance(data, str | os.PathLike) else "data",
            *(f"{key}={_spelled(value)}" for key, value in shared.items() if value is not None),
        ),
    )


def _spelled(value: object) -> str:
    return "plan" if isinstance(value, Plan) else repr(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


def names_of(given: str | Iterable[str] | None) -> list[str]:
    return [name for item in ([given] if isinstance(given, str) else given or ()) for name in item.split(",")]


def _inputs(shared: Shared) -> list[TensorSpec]:
    inputs = shared.get("inputs") or ()
    if isinstance(inputs, Mapping):
        inputs = [f"{name}:{spell_shape(shape)}" for name, shape in inputs.items()]
    return [parse_input(text) for text in ([inputs] if isinstance(inputs, str) else inputs)]


def _feeding(data: Any, shared: Shared, config: Config) -> SampleOptions:
    samples, batch_size, seed = shared.get("samples"), shared.get("batch_size"), shared.get("seed", 0)
    for flag, number, least in (("--samples", samples, 1), ("--batch-size", batch_size, 1), ("--seed", seed, 0)):
        if number is not None and number < least:
            raise UsageError(f"{flag} cannot be {number}. Give {least} or more.")
    specs, preprocess = _inputs(shared), shared.get("preprocess")
    steps = {"preset": preprocess} if isinstance(preprocess, str) else dict(preprocess or {})
    steps = {key: value for key, value in {**steps, "labels": _path(shared.get("labels"))}.items() if value is not None}
    expected = _path(shared.get("expected"))
    if data is None and (steps or expected):
        raise UsageError("options for images, labels and expected outputs need --data. Give it, or leave them out.")
    reader = None if data is None else reader_of(Data(data, override(config.images, steps), bool(steps), expected))
    is_in_files = isinstance(data, str | os.PathLike) and not split_reference(os.fspath(data))
    return SampleOptions(reader, specs, samples, batch_size, seed, is_in_files)


def specs_of_backends(backends: str | Iterable[str]) -> list[Spec]:
    texts = [backends] if isinstance(backends, str) else list(backends)
    return list({spec.text: spec for text in texts for spec in parse_specs(text)}.values())


def _rules(config: Config, given: Judging) -> Rules:
    """Arguments go before the config, and an output's own tolerance before both."""
    general = override(
        Bounds(atol=config.atol, rtol=config.rtol), {"atol": given.get("atol"), "rtol": given.get("rtol")}
    )
    own = {name: tolerance for name, bounds in config.outputs.items() if (tolerance := _tolerance(bounds))}
    names = names_of(given.get("any_order")) or config.any_order
    task = override(config.task, {"max_accuracy_drop": given.get("max_accuracy_drop")})
    return Rules(_tolerance(general), own, tuple(names), Task(**task.model_dump()))


def _tolerance(bounds: Bounds) -> Tolerance | None:
    return None if bounds.atol is None and bounds.rtol is None else Tolerance(bounds.atol or 0.0, bounds.rtol or 0.0)
