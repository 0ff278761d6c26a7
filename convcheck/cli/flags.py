"""The options that commands share, in groups. Each group is the signature of a function that is never called."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from convcheck.defaults import CONFIG, LOCATE_TIME, OUT, TIMEOUT
from convcheck.errors import UsageError

_IMAGE_STEPS = ("resize", "crop", "mean", "std", "channels", "layout")
_NEGATED = ("no_cache", "no_locate")
_OUT = Path(OUT)

Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A model file or folder, file.py:function, or torchvision:NAME.", show_default=False
    ),
]
Backends = Annotated[
    list[str] | None,
    Option(metavar="SPEC,…", help="Backends, as name[:key=value|:flag]. `convcheck doctor` lists them."),
]
Resume = Annotated[bool, Option("--resume", help="Go on with the unfinished run in --out.")]
Cluster = Annotated[str | None, Option(metavar="ADDRESS|local", help="Run on a Ray cluster.")]


def feeding(
    data: Annotated[
        str | None,
        Option(
            metavar="PATH", help="Arrays, images, a recording or file.py:function. Without it, inputs are generated."
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input", metavar="[NAME:]SHAPE[:DTYPE]", help="An input's shape, such as x:1x3x224x224. Repeat for each."
        ),
    ] = None,
    samples: Annotated[
        int | None, Option(metavar="N", help="How many samples to generate (8), or at most to read (all).")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of generated inputs.")] = 0,
    expected: Annotated[
        Path | None, Option(metavar="FILE", help="Polygraphy's saved outputs, as the reference.")
    ] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="Images: `name label` lines, or a CSV file.")] = None,
    preprocess: Annotated[
        str | None, Option(metavar="PRESET", help="Images: imagenet, inception, clip, caffe, unit or raw.")
    ] = None,
    resize: Annotated[str | None, Option(metavar="N|HxW", help="Images: the shorter side, or the exact size.")] = None,
    crop: Annotated[str | None, Option(metavar="N|HxW", help="Images: the central part to keep.")] = None,
    mean: Annotated[str | None, Option(metavar="X,…", help="Images: subtracted from each channel.")] = None,
    std: Annotated[str | None, Option(metavar="X,…", help="Images: each channel is then divided by this.")] = None,
    channels: Annotated[str | None, Option(metavar="ORDER", help="Images: rgb, bgr or grey.")] = None,
    layout: Annotated[str | None, Option(metavar="ORDER", help="Images: nchw or nhwc.")] = None,
) -> None: ...


def batching(
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Rows in a sample, where the model leaves that free.")
    ] = None,
) -> None: ...


def loading(
    weights: Annotated[
        Path | None,
        Option(metavar="FILE", help="A state_dict or safetensors file for file.py:function or torchvision:NAME."),
    ] = None,
    training: Annotated[
        bool, Option("--training", help="Let a torch model's BatchNorm use each batch's statistics.")
    ] = False,
    signature: Annotated[
        str | None, Option(metavar="NAME", help="Which of a SavedModel's signatures to check.")
    ] = None,
    outputs: Annotated[
        list[str] | None, Option("--output", metavar="NAME", help="An output of a frozen GraphDef. Repeat for each.")
    ] = None,
    trust_code: Annotated[bool, Option("--trust-code", help="Let the model file run code while it loads.")] = False,
    config: Annotated[
        Path | None, Option(metavar="FILE", help=f"Settings; by default {CONFIG}, if it is here.")
    ] = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Reuse nothing from earlier runs, and keep nothing.")] = False,
) -> None: ...


def judging(
    atol: Annotated[
        float | None, Option(metavar="X", help="Judge by this absolute tolerance, not by the envelope.")
    ] = None,
    rtol: Annotated[
        float | None, Option(metavar="X", help="Judge by this relative tolerance, not by the envelope.")
    ] = None,
    any_order: Annotated[
        str | None, Option(metavar="OUTPUT,…", help="Outputs whose rows may come in any order, together.")
    ] = None,
    max_accuracy_drop: Annotated[
        str | None, Option(metavar="SHARE", help="Fail if top-1 drops by more, as in 0.01 or 1%.")
    ] = None,
) -> None: ...


def locating(
    plan: Annotated[Path | None, Option(metavar="FILE", help="Apply a plan that repair wrote.")] = None,
    no_locate: Annotated[bool, Option("--no-locate", help="Do not search for the culprits of a failure.")] = False,
    locate_time: Annotated[
        float, Option(metavar="SECONDS", help="The limit for that search, for each check.")
    ] = LOCATE_TIME,
    layers: Annotated[bool, Option("--layers", help="Measure the local and accumulated error of every node.")] = False,
    dump: Annotated[
        list[str] | None, Option(metavar="NAME", help="Save the tensors of a node or module; * is a wildcard.")
    ] = None,
    reproduce: Annotated[
        list[str] | None, Option(metavar="NAME", help="Write a reproducer for these nodes, right or wrong.")
    ] = None,
) -> None: ...


def timing(
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="The limit for one build, or for one run of one sample.")
    ] = TIMEOUT,
) -> None: ...


def writing(out: Annotated[Path, Option(metavar="DIR", help="The folder to write into.")] = _OUT) -> None: ...


READING = (feeding, batching, loading, timing)
CHECKING = (feeding, batching, judging, locating, loading, timing, writing)


def as_arguments(parsed: dict[str, Any]) -> dict[str, Any]:
    """A command's parameters as the arguments of the library's function, which mostly have the same names."""
    arguments = {name: value for name, value in parsed.items() if name not in (*_IMAGE_STEPS, *_NEGATED)}
    arguments |= {name.removeprefix("no_"): not parsed[name] for name in _NEGATED if name in parsed}
    if "preprocess" in parsed:
        arguments["preprocess"] = {"preset": parsed["preprocess"], **{name: parsed[name] for name in _IMAGE_STEPS}}
    if "config" in parsed and parsed["config"] is None and Path(CONFIG).is_file():
        arguments["config"] = CONFIG
    return arguments


def as_map(given: list[str] | None) -> dict[str, str]:
    pairs = [pair.partition("=") for item in given or () for pair in item.split(",")]
    if bad := [f"{ours}{theirs}" for ours, _, theirs in pairs if not ours or not theirs]:
        raise UsageError(f"--map '{bad[0]}' is not a pair. Write SOURCE_NAME=PORT_NAME.")
    return {ours: theirs for ours, _, theirs in pairs}
