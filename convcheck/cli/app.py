"""The commands. Each imports the library only when it runs, which keeps `--help` quick."""

from typing import Annotated

import typer

import convcheck
from convcheck.cli import flags
from convcheck.defaults import TIMEOUT
from convcheck.errors import UsageError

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
    model: flags.Model,
    backends: Backends = None,
    against: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A conversion of your own to judge. Repeat for several.")
    ] = None,
    map_: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="SOURCE=PORT", help="Pair an input or output with one of --against."),
    ] = None,
    data: flags.Data = None,
    inputs: flags.Input = None,
    samples: flags.Samples = None,
    batch_size: flags.BatchSize = None,
    seed: flags.Seed = 0,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    weights: flags.Weights = None,
    trust_code: flags.TrustCode = False,
    timeout: flags.Timeout = TIMEOUT,
    no_cache: flags.NoCache = False,
    no_locate: Annotated[bool, typer.Option("--no-locate", hidden=True)] = False,
    out: flags.Out = flags.DEFAULT_OUT,
) -> int:
    """Run a model and its conversions on the same data, and judge their outputs.

    The backends are relax,torch unless --backends or --against says otherwise.
    """
    from convcheck.cli.screen import show_report, showing_progress

    with showing_progress() as progress:
        report = convcheck.compare(
            model,
            data,
            backends,
            against,
            inputs=inputs or (),
            samples=samples,
            batch_size=batch_size,
            seed=seed,
            atol=atol,
            rtol=rtol,
            map=_pairs(map_ or []),
            weights=weights,
            trust_code=trust_code,
            timeout=timeout,
            out=out,
            progress=progress,
        )
    show_report(report, out)
    return report.exit_code


@app.command()
def inspect(
    model: flags.Model,
    backends: Backends = None,
    data: flags.Data = None,
    inputs: flags.Input = None,
    batch_size: flags.BatchSize = None,
    weights: flags.Weights = None,
    trust_code: flags.TrustCode = False,
    timeout: flags.Timeout = TIMEOUT,
) -> None:
    """Show a model's inputs, outputs and operators, and what each backend lacks."""
    from convcheck.cli.screen import show_inspection, showing_progress

    with showing_progress() as progress:
        progress(f"inspecting {model}")
        inspection = convcheck.inspect(
            model,
            backends,
            data=data,
            inputs=inputs or (),
            batch_size=batch_size,
            weights=weights,
            trust_code=trust_code,
            timeout=timeout,
        )
    show_inspection(inspection)


@app.command()
def doctor(timeout: flags.Timeout = TIMEOUT) -> None:
    """Show what can run on this machine, and how to get the rest."""
    from convcheck.cli.screen import show_diagnosis, showing_progress

    with showing_progress() as progress:
        progress("trying each backend")
        diagnosis = convcheck.doctor(timeout=timeout)
    show_diagnosis(diagnosis)


def _pairs(items: list[str]) -> dict[str, str]:
    pairs = [pair.partition("=") for item in items for pair in item.split(",")]
    for ours, _, theirs in pairs:
        if not ours or not theirs:
            raise UsageError(f"--map '{ours}{theirs}' is not a pair. Write SOURCE_NAME=PORT_NAME.")
    return {ours: theirs for ours, _, theirs in pairs}
