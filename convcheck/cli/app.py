"""The commands. Each imports the library only when it runs, which keeps `--help` quick."""

from typing import Annotated

import typer

import convcheck
from convcheck.cli import flags
from convcheck.defaults import TIMEOUT

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Backends = Annotated[
    list[str] | None,
    typer.Option(metavar="SPEC,…", help="Backends, as name[:key=value|:flag]. `convcheck doctor` lists them."),
]


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"convcheck {version('convcheck')}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Check that a ported neural network is still the same model.

    Exit status: 0 every check passed; 1 a check failed; 2 bad usage or input; 3 none failed, but one could not
    be made; 4 a fault in convcheck itself.
    """


@app.command()
def compare(
    context: typer.Context,
    model: flags.Model,
    backends: Backends = None,
    against: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A conversion of your own to judge. Repeat for several.")
    ] = None,
    map: Annotated[
        list[str] | None, typer.Option(metavar="SOURCE=PORT", help="Pair an input or output with one of --against.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="NAME", help="What the ports compute in: fp16, bf16 or tf32.")
    ] = None,
    data: flags.Data = None,
    inputs: flags.Input = None,
    samples: flags.Samples = None,
    batch_size: flags.BatchSize = None,
    seed: flags.Seed = 0,
    expected: flags.Expected = None,
    labels: flags.Labels = None,
    preprocess: flags.Preprocess = None,
    resize: flags.Resize = None,
    crop: flags.Crop = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    channels: flags.Channels = None,
    layout: flags.Layout = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    any_order: Annotated[
        str | None, typer.Option(metavar="OUTPUT,…", help="Outputs whose rows may come in any order, together.")
    ] = None,
    max_accuracy_drop: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Fail if top-1 drops by more, as in 0.01 or 1%.")
    ] = None,
    config: flags.Config = None,
    weights: flags.Weights = None,
    trust_code: flags.TrustCode = False,
    timeout: flags.Timeout = TIMEOUT,
    no_cache: flags.NoCache = False,
    no_locate: Annotated[bool, typer.Option("--no-locate", hidden=True)] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the unfinished run in --out.")] = False,
    out: flags.Out = flags.DEFAULT_OUT,
) -> int:
    """Run a model and its conversions on the same data, and judge their outputs.

    The backends are relax,torch unless --backends or --against says otherwise.
    """
    from convcheck.cli.screen import show_report, showing_progress

    with showing_progress() as progress:
        report = convcheck.compare(**flags.as_arguments(context.params), progress=progress)
    show_report(report, out)
    return report.exit_code


@app.command()
def record(
    context: typer.Context,
    model: flags.Model,
    data: flags.Data = None,
    inputs: flags.Input = None,
    samples: flags.Samples = None,
    batch_size: flags.BatchSize = None,
    seed: flags.Seed = 0,
    labels: flags.Labels = None,
    preprocess: flags.Preprocess = None,
    resize: flags.Resize = None,
    crop: flags.Crop = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    channels: flags.Channels = None,
    layout: flags.Layout = None,
    config: flags.Config = None,
    weights: flags.Weights = None,
    trust_code: flags.TrustCode = False,
    timeout: flags.Timeout = TIMEOUT,
    no_cache: flags.NoCache = False,
    out: flags.Out = flags.DEFAULT_OUT,
) -> None:
    """Write samples and the model's outputs as a dataset, which compare --data takes as the reference."""
    from convcheck.cli.screen import show_recording, showing_progress

    with showing_progress() as progress:
        recording = convcheck.record(**flags.as_arguments(context.params), progress=progress)
    show_recording(recording)


@app.command()
def inspect(
    context: typer.Context,
    model: flags.Model,
    backends: Backends = None,
    data: flags.Data = None,
    inputs: flags.Input = None,
    batch_size: flags.BatchSize = None,
    config: flags.Config = None,
    weights: flags.Weights = None,
    trust_code: flags.TrustCode = False,
    timeout: flags.Timeout = TIMEOUT,
    no_cache: flags.NoCache = False,
) -> None:
    """Show a model's inputs, outputs and operators, and what each backend lacks."""
    from convcheck.cli.screen import show_inspection, showing_progress

    with showing_progress() as progress:
        progress(f"inspecting {model}")
        inspection = convcheck.inspect(**flags.as_arguments(context.params))
    show_inspection(inspection)


@app.command()
def doctor(timeout: flags.Timeout = TIMEOUT) -> None:
    """Show what can run on this machine, and how to get the rest."""
    from convcheck.cli.screen import show_diagnosis, showing_progress

    with showing_progress() as progress:
        progress("trying each backend")
        diagnosis = convcheck.doctor(timeout=timeout)
    show_diagnosis(diagnosis)
