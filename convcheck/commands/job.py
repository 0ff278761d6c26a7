"""A command's arguments, checked and turned into what each step takes, before any framework is imported."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from convcheck import registry
from convcheck.build.spec import Spec, parse_specs
from convcheck.cache import Cache
from convcheck.commands.options import Judging, Location, Shared, flag_of, names_in, options_of
from convcheck.config import Bounds, Config, GateLimits, Images, override, read_config
from convcheck.data.arguments import arguments_named
from convcheck.data.domains import Domain, parse_range
from convcheck.data.reading import Data, Reader, reader_of
from convcheck.data.shapes import parse_input
from convcheck.engine.checks import Checks, backend_checks
from convcheck.engine.envelopes import Envelopes
from convcheck.engine.int8 import require_calibration_data
from convcheck.envelopes.allowance import Tolerance
from convcheck.errors import UsageError, suggestion
from convcheck.files import require_readable
from convcheck.graph.plan import Plan, read_plan
from convcheck.judge.loss import Gates
from convcheck.judge.rules import Rules
from convcheck.judge.task import Task
from convcheck.locate.locator import LocateOptions
from convcheck.plugins import LoadOptions
from convcheck.progress import Progress
from convcheck.results import Report
from convcheck.sources.identify import identify
from convcheck.sources.opening import ModelRequest, OpenModel, open_model
from convcheck.sources.samples import SampleOptions
from convcheck.sources.translations import Lifting
from convcheck.tensors import TensorSpec, spell_shape
from convcheck.user_code import split_reference
from convcheck.workers.pool import WorkerPool

_OPTIONS = options_of(Judging)


@dataclass(frozen=True)
class Job:
    request: ModelRequest
    """For `open_model`."""
    rules: Rules
    """For `run_checks`."""
    locating: LocateOptions
    """For `locate`."""
    config: Config
    plan: Plan | None
    timeout: float
    notes: tuple[str, ...]
    command: str
    """The command line, or "" for a call of the library."""
    data_text: str
    argument_texts: tuple[str, ...]
    """The data and the keyword arguments as Python source, for the report of a call."""

    def checks_for(self, specs: Sequence[Spec], folder: Path | None = None) -> Checks:
        return backend_checks(specs, self.config.targets, self.plan, folder)

    def with_request(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, request=dataclasses.replace(self.request, **changes))

    def with_one_graph(self, checks: Checks, lifting: Lifting = "cache", is_stepped: bool = False) -> "Job":
        """Have one graph serve a model's first call and its later ones, if the backends are to run those.

        A plan, a calibration and the user's names of tensors are those of the first call's own graph.
        """
        steps = self.request.samples.steps
        has_later_calls = steps != 1 and (is_stepped or steps is not None or self.rules.probe is not False)
        needs_own_graph = self.plan or self.locating.asks_for_details or any(one.quantizes for one in checks.backends)
        if not all(one.takes_any_cache for one in checks.backends):
            lifting = "buffers" if lifting == "all" else ""
        is_from_graph = any(not one.backend.source_form for one in checks.backends)
        return self.with_request(lifting=lifting) if has_later_calls and is_from_graph and not needs_own_graph else self

    def with_load_options(self, **changes: Any) -> "Job":
        model = self.request.model
        return self.with_request(
            model=dataclasses.replace(model, options=dataclasses.replace(model.options, **changes))
        )

    def with_locating(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, locating=dataclasses.replace(self.locating, **changes))

    def open_model(
        self,
        pool: WorkerPool,
        checks: Checks,
        progress: Progress | None,
        start_checks: bool = True,
        envelopes: Envelopes | None = None,
    ) -> OpenModel:
        """Open the model for these checks, which import their frameworks meanwhile."""
        require_calibration_data(checks.backends, self.request.samples)
        pool.import_ahead(self.request.model.imports)
        if start_checks:
            checks.start_early(pool)
            if envelopes is not None and self.request.model.is_live and self.rules.tolerance is None:
                envelopes.start()  # Its worker then starts during the export.
        # Ports that are judged by a tolerance need no graph, so they work even for a source that we cannot translate.
        needs_graph = bool(checks.built or self.locating.dump) or self.rules.tolerance is None
        samples = dataclasses.replace(self.request.samples, ports=lambda: checks.port_inputs(pool))
        imports = [registry.module_in_role("envelope")] if self.rules.tolerance is None else []
        request = dataclasses.replace(self.request, samples=samples)
        model = open_model(pool, request, progress, translate=needs_graph, later_imports=imports)
        self.locating.check_names(model.graph)
        return model

    def annotated(self, report: Report, checks: Checks) -> Report:
        """Add to a report where the settings came from, and how to repeat the run."""
        return dataclasses.replace(
            report, notes=(*self.notes, *report.notes), command=self.command or self._call_text(checks)
        )

    def _call_text(self, checks: Checks) -> str:
        """Write a call that repeats the run. A variable's name stands for each argument that is a live object."""
        model = self.request.model
        arguments = [
            "model" if model.is_live else repr(model.label),
            self.data_text,
            f"backends={[candidate.name for candidate in checks.backends]}",
        ]
        if checks.ports:
            arguments.append("against=ports")
        return f"convcheck.compare({', '.join([*arguments, *self.argument_texts])})"


def make_job(model: Any, data: Any, arguments: Shared, allowed: type = Judging) -> Job:
    """Check a command's arguments. `allowed` is the group of keyword arguments that it takes."""
    given = _with_defaults(arguments, allowed)
    inputs = _input_specs(given)
    weights = _path(given["weights"])
    if weights is not None:
        require_readable(weights, "--weights")
    load_options = LoadOptions(
        trust_code=given["trust_code"],
        weights=weights,
        training=given["training"],
        signature=given["signature"],
        inputs=tuple(spec.name for spec in inputs if spec.name),
        outputs=tuple(names_in(given["outputs"])),
        plugins=plugin_paths(given["plugins"]),
    )
    identified = identify(model, load_options)
    config_path = given["config"]
    config = Config() if config_path is None else read_config(Path(config_path))
    samples = _sample_options(data, inputs, given, config)
    in_samples = (samples.reader.arguments if samples.reader else ()) or arguments_named(load_options.inputs)
    identified = dataclasses.replace(identified, options=dataclasses.replace(load_options, arguments=in_samples))
    return Job(
        request=ModelRequest(identified, samples, Cache.from_environment(given["cache"])),
        rules=_rules(given, config),
        locating=LocateOptions(
            search=given["locate"],
            seconds=given["locate_time"],
            layers=given["layers"],
            dump=tuple(names_in(given["dump"])),
            reproduce=tuple(names_in(given["reproduce"])),
        ),
        config=config,
        plan=_plan(given["plan"]),
        timeout=given["timeout"],
        notes=() if config_path is None else (f"settings from {config_path}",),
        command=given.get("command", ""),
        data_text=_as_source(data) if data is None or isinstance(data, str | os.PathLike) else "data",
        argument_texts=tuple(_argument_text(name, value) for name, value in arguments.items() if value is not None),
    )


def unique_specs(backends: str | Iterable[str]) -> list[Spec]:
    return list({spec.text: spec for spec in parse_specs(backends)}.values())


def _with_defaults(arguments: Mapping[str, Any], allowed: type) -> Judging:
    """Check the arguments' names and ranges, and fill in those that were left out."""
    for name in arguments:
        if name not in allowed.__annotations__:
            raise TypeError(f"unexpected keyword argument '{name}'.{suggestion(name, allowed.__annotations__)}")
    values = {name: option.default for name, option in _OPTIONS.items()} | dict(arguments)
    for name, option in _OPTIONS.items():
        value = values[name]
        if option.minimum is not None and value is not None and value < option.minimum:
            raise UsageError(f"{flag_of(name, option)} cannot be {value}. Give {option.minimum} or more.")
        if option.is_time_limit and not value > 0:
            raise UsageError(f"{flag_of(name, option)} cannot be {value}. Give a positive number of seconds.")
    return cast(Judging, values)


def _argument_text(name: str, value: object) -> str:
    is_live_data = name == "calibration" and not isinstance(value, str | os.PathLike)
    return f"{name}={name if is_live_data else _as_source(value)}"


def _as_source(value: object) -> str:
    if isinstance(value, Plan):
        return "plan"
    return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


def plugin_paths(given: Location | Iterable[Location] | None) -> tuple[Path, ...]:
    files = tuple(map(Path, [given] if isinstance(given, str | os.PathLike) else given or ()))
    for file in files:
        require_readable(file, "--plugin")
    return files


def _plan(given: Location | Plan | None) -> Plan | None:
    return given if given is None or isinstance(given, Plan) else read_plan(Path(given))


def _input_specs(given: Shared) -> list[TensorSpec]:
    inputs = given["inputs"] or ()
    if isinstance(inputs, str):
        inputs = [inputs]
    elif isinstance(inputs, Mapping):
        inputs = [f"{name}:{spell_shape(shape)}" for name, shape in inputs.items()]
    return [parse_input(text) for text in inputs]


def _ranges(given: Shared) -> list[tuple[str, Domain]]:
    ranges = given["range"] or ()
    if isinstance(ranges, str):
        ranges = [ranges]
    elif isinstance(ranges, Mapping):
        ranges = [f"{name}:{low}..{high}" for name, (low, high) in ranges.items()]
    return [parse_range(text) for text in ranges]


def _sample_options(data: Any, inputs: list[TensorSpec], given: Judging, config: Config) -> SampleOptions:
    image_settings = _image_settings(given)
    expected = _path(given["expected"])
    images = override(config.images, image_settings)
    calibration = _calibration_reader(given["calibration"], images)
    reader = None
    if data is not None:
        reader = reader_of(Data(data, images, bool(image_settings), expected))
    elif expected or (image_settings and calibration is None):
        raise UsageError("options for images, labels and expected outputs need --data. Give it, or leave them out.")
    is_in_files = isinstance(data, str | os.PathLike) and not split_reference(os.fspath(data))
    counts = given["samples"], given["batch_size"], given["seed"]
    return SampleOptions(
        reader, inputs, *counts, is_in_files, _ranges(given), steps=given["steps"], calibration=calibration
    )


def _calibration_reader(data: Any, images: Images) -> Reader | None:
    """Its images are prepared like those of the data, but need no labels."""
    try:
        return None if data is None else reader_of(Data(data, images.model_copy(update={"labels": None}), False, None))
    except UsageError as error:
        raise UsageError(str(error).replace("--data", "--calibration")) from error


def _image_settings(given: Shared) -> dict[str, Any]:
    """Collect the arguments that override the config's `[images]`."""
    preprocess = given["preprocess"]
    settings = {"preset": preprocess} if isinstance(preprocess, str) else dict(preprocess or {})
    return {key: value for key, value in {**settings, "labels": _path(given["labels"])}.items() if value is not None}


def _rules(given: Judging, config: Config) -> Rules:
    """Combine the arguments with the config. An argument overrides the config, but not an output's own tolerance."""
    general = override(Bounds(atol=config.atol, rtol=config.rtol), {"atol": given["atol"], "rtol": given["rtol"]})
    per_output = {name: tolerance for name, bounds in config.outputs.items() if (tolerance := _tolerance(bounds))}
    any_order = names_in(given["any_order"]) or config.any_order
    task = override(config.task, {"max_accuracy_drop": given["max_accuracy_drop"]})
    gates = GateLimits(**config.model_dump(include=set(GateLimits.model_fields)))
    gates = override(gates, {name: dict(given)[name] for name in GateLimits.model_fields})
    return Rules(
        _tolerance(general),
        per_output,
        tuple(any_order),
        Task(**task.model_dump()),
        probe=given["probe"],
        only=tuple(names_in(given["only"]) or config.only),
        ignore=tuple(names_in(given["ignore"]) or config.ignore),
        mask_by=given["mask_by"] or config.mask_by,
        gates=Gates(**gates.model_dump()),
    )


def _tolerance(bounds: Bounds) -> Tolerance | None:
    if bounds.atol is None and bounds.rtol is None:
        return None
    return Tolerance(bounds.atol or 0.0, bounds.rtol or 0.0)
