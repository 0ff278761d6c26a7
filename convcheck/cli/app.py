"""The commands. Each imports the library only when it runs, which keeps `--help` quick."""

import inspect as reflection
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import convcheck
from convcheck.cli import flags

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_Command = Callable[..., int | None]


def _command(*groups: Callable[..., None]) -> Callable[[_Command], _Command]:
    """Enter a command with its own parameters and those of the groups, which it gets as the library's arguments."""

    def enter(function: _Command) -> _Command:
        def run(context: typer.Context, **parsed: Any) -> int | None:
            return function(
                **flags.as_arguments(parsed), **({"command": context.obj} if flags.judging in groups else {})
            )

        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for holder in (run, function, *groups)
            for parameter in reflection.signature(holder).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        vars(run)["__signature__"] = reflection.Signature(parameters)
        app.command(function.__name__, help=function.__doc__)(run)
        return function

    return enter


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"convcheck {version('convcheck')}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Check that a ported neural network is still the same model.

    Exit status: 0 every check passed; 1 a check failed; 2 bad usage or input; 3 none failed, but one could not
    be made; 4 a fault in convcheck itself.
    """


@_command(*flags.CHECKING)
def compare(
    model: flags.Model,
    backends: flags.Backends = None,
    against: Annotated[
        list[str] | None, Option(metavar="FILE", help="A conversion of your own to judge. Repeat for several.")
    ] = None,
    map: Annotated[
        list[str] | None, Option(metavar="SOURCE=PORT", help="Pair an input or output with one of --against.")
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="NAME", help="What the ports compute in: fp16, bf16 or tf32.")
    ] = None,
    resume: flags.Resume = False,
    cluster: flags.Cluster = None,
    **shared: Any,
) -> int:
    """Run a model and its conversions on the same data, and judge their outputs.

    The backends are relax,torch unless --backends or --against says otherwise.
    """
    from convcheck.cli.screen import show_report, showing_progress

    own: dict[str, Any] = {"map": flags.as_map(map), "precision": precision, "resume": resume, "cluster": cluster}
    with showing_progress() as progress:
        report = convcheck.compare(model, backends=backends, against=against, progress=progress, **shared | own)
    return show_report(report, shared["out"])


@_command(*flags.CHECKING)
def convert(
    model: flags.Model,
    to: Annotated[str, Option(metavar="SPEC", help="torch, relax, tensorrt, onnx or tensorflow, with its options.")],
    **shared: Any,
) -> int:
    """Regenerate a model in --out, load what was written, and compare that with the source."""
    from convcheck.cli.screen import show_report, showing_progress
    from convcheck.commands.convert import write_conversion

    with showing_progress() as progress:
        report = write_conversion(model, to, progress=progress, **shared)
    return show_report(report, shared["out"])


@_command(*flags.CHECKING)
def repair(
    model: flags.Model, backend: Annotated[str, Option(metavar="SPEC", help="The backend to repair.")], **shared: Any
) -> int:
    """Search for a smallest plan under which a backend passes, and write it as plan.json in --out."""
    from convcheck.cli.screen import show_repair, showing_progress

    with showing_progress() as progress:
        result = convcheck.repair(model, backend, progress=progress, **shared)
    return show_repair(result, shared["out"])


@_command(flags.feeding, flags.judging, flags.loading, flags.timing, flags.writing)
def bench(
    models: Annotated[list[str], typer.Argument(metavar="MODEL…", show_default=False)],
    backends: flags.Backends = None,
    batch_sizes: Annotated[list[str] | None, Option("--batch-size", metavar="N,…", help="A row for each.")] = None,
    precisions: Annotated[
        list[str] | None, Option("--precision", metavar="NAME,…", help="fp32, fp16, bf16, tf32: a row for each.")
    ] = None,
    warmup: Annotated[int, Option(metavar="N", help="Runs that are not timed.")] = 5,
    repeats: Annotated[int, Option(metavar="N", help="The least number of timed runs.")] = 20,
    min_time: Annotated[float, Option(metavar="SECONDS", help="The least time for those runs.")] = 1.0,
    end_to_end: Annotated[bool, Option("--end-to-end", help="Include the transfer of inputs and outputs.")] = False,
    fill: Annotated[str, Option(metavar="KIND", help="The timed inputs: data, zeros, ones or random.")] = "data",
    threads: Annotated[
        int | None, Option(metavar="N", help="For each framework; by default, one for each core.")
    ] = None,
    per_op: Annotated[bool, Option("--per-op", help="Profile each kernel or region.")] = False,
    counters: Annotated[bool, Option("--counters", help="Add the CPU's performance counters to that profile.")] = False,
    plan: Annotated[Path | None, Option(metavar="FILE", help="Apply a plan that repair wrote.")] = None,
    **shared: Any,
) -> int:
    """Time models on backends, beside their own framework. The backends are relax,onnxruntime by default."""
    own = {name: value for name, value in locals().items() if name != "shared"}
    from convcheck.cli.figures import show_benchmark
    from convcheck.cli.screen import showing_progress

    with showing_progress() as progress:
        result = convcheck.bench(progress=progress, **own, **shared)
    return show_benchmark(result, shared["out"])


@_command(*flags.READING, flags.writing)
def tune(
    model: flags.Model,
    trials: Annotated[int, Option(metavar="N", help="How many schedules to try, beyond those of earlier runs.")],
    backend: Annotated[str, Option(metavar="SPEC", help="relax, with the options that it will run with.")] = "relax",
    **shared: Any,
) -> int:
    """Search for faster schedules with MetaSchedule, into the folder tuning in --out."""
    from convcheck.cli.figures import show_tuning
    from convcheck.cli.screen import showing_progress

    with showing_progress() as progress:
        tuning = convcheck.tune(model, trials, backend=backend, progress=progress, **shared)
    return show_tuning(tuning, backend)


@_command(flags.timing)
def conformance(
    backend: Annotated[str, Option(metavar="SPEC", help="The backend or accelerator, also as file.py:Class.")],
    match: Annotated[str, Option(metavar="REGEX", help="Only the cases or operators that match.")] = "",
    **shared: Any,
) -> int:
    """Run ONNX's operator cases on a backend, and print what it supports. Exits 1 if it gets one wrong."""
    from convcheck.cli.figures import show_support
    from convcheck.cli.screen import showing_progress

    with showing_progress() as progress:
        support = convcheck.conformance(backend, match, progress=progress, **shared)
    return show_support(support)


@_command(*flags.READING, flags.writing)
def record(model: flags.Model, **shared: Any) -> None:
    """Write samples and the model's outputs as a dataset, which compare --data takes as the reference."""
    from convcheck.cli.screen import show_recording, showing_progress

    with showing_progress() as progress:
        recording = convcheck.record(model, progress=progress, **shared)
    show_recording(recording)


@_command(*flags.READING)
def inspect(model: flags.Model, backends: flags.Backends = None, **shared: Any) -> None:
    """Show a model's inputs, outputs and operators, and what each backend lacks."""
    from convcheck.cli.screen import show_inspection, showing_progress

    with showing_progress() as progress:
        progress(f"inspecting {model}")
        inspection = convcheck.inspect(model, backends, **shared)
    show_inspection(inspection)


@_command()
def report(
    path: Annotated[Path, typer.Argument(metavar="REPORT.json", show_default=False)],
    baseline: Annotated[
        Path | None, Option(metavar="OLD.json", help="Show what is worse than there, and exit 1 if any is.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where its pages go; by default, beside it.")] = None,
) -> int:
    """Render a saved run again, or compare it with an earlier one."""
    from convcheck.cli.screen import show_report

    folder = out or (path if path.is_dir() else path.parent)
    return show_report(convcheck.report(path, baseline, out=folder), folder)


@_command(flags.writing)
def suite(
    path: Annotated[Path, typer.Argument(metavar="SUITE.toml", show_default=False)],
    resume: flags.Resume = False,
    cluster: flags.Cluster = None,
    trust_code: Annotated[bool, Option("--trust-code", help="Let the model files run code while they load.")] = False,
    no_cache: Annotated[bool, Option("--no-cache", help="Reuse nothing from earlier runs, and keep nothing.")] = False,
    **shared: Any,
) -> int:
    """Compare many models, as a TOML file lists them, into one index page."""
    from convcheck.cli.screen import show_suite, showing_progress

    with showing_progress() as progress:
        result = convcheck.suite(
            path, resume=resume, cluster=cluster, trust_code=trust_code, progress=progress, **shared
        )
    return show_suite(result, shared["out"])


@_command(flags.timing)
def doctor(**shared: Any) -> None:
    """Show what can run on this machine, and how to get the rest."""
    from convcheck.cli.screen import show_diagnosis, showing_progress

    with showing_progress() as progress:
        progress("trying each backend")
        diagnosis = convcheck.doctor(**shared)
    show_diagnosis(diagnosis)
