"""The options that commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from convcheck.defaults import CONFIG, OUT
from convcheck.errors import UsageError

Model = Annotated[
    str,
    Argument(metavar="MODEL", help="An ONNX or torch file, file.py:function, or torchvision:NAME.", show_default=False),
]
Data = Annotated[
    str | None,
    Option(metavar="PATH", help="Arrays, images, a recording or file.py:function. Without it, inputs are generated."),
]
Input = Annotated[
    list[str] | None,
    Option("--input", metavar="[NAME:]SHAPE[:DTYPE]", help="An input's shape, such as x:1x3x224x224. Repeat for each."),
]
Samples = Annotated[int | None, Option(metavar="N", help="How many samples to generate (8), or at most to read (all).")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Rows in a sample, where the model leaves that free.")]
Seed = Annotated[int, Option(metavar="N", help="The seed of generated inputs.")]
Atol = Annotated[float | None, Option(metavar="X", help="Judge by this absolute tolerance, not by the envelope.")]
Rtol = Annotated[float | None, Option(metavar="X", help="Judge by this relative tolerance, not by the envelope.")]
Weights = Annotated[
    Path | None,
    Option(metavar="FILE", help="A state_dict or safetensors file for file.py:function or torchvision:NAME."),
]
TrustCode = Annotated[bool, Option("--trust-code", help="Let the model file run code while it loads.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="The limit for one build, or for one run of one sample.")]
NoCache = Annotated[bool, Option("--no-cache", help="Reuse nothing from earlier runs.", hidden=True)]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to write into.")]


Config = Annotated[Path | None, Option(metavar="FILE", help=f"Settings; by default {CONFIG}, if it is here.")]
Expected = Annotated[Path | None, Option(metavar="FILE", help="Polygraphy's saved outputs, as the reference.")]
Labels = Annotated[Path | None, Option(metavar="FILE", help="Images: `name label` lines, or a CSV file.")]
Preprocess = Annotated[
    str | None, Option(metavar="PRESET", help="Images: imagenet, inception, clip, caffe, unit or raw.")
]
Resize = Annotated[str | None, Option(metavar="N|HxW", help="Images: the shorter side, or the exact size.")]
Crop = Annotated[str | None, Option(metavar="N|HxW", help="Images: the central part to keep.")]
Mean = Annotated[str | None, Option(metavar="X,…", help="Images: subtracted from each channel.")]
Std = Annotated[str | None, Option(metavar="X,…", help="Images: each channel is then divided by this.")]
Channels = Annotated[str | None, Option(metavar="ORDER", help="Images: rgb, bgr or grey.")]
Layout = Annotated[str | None, Option(metavar="ORDER", help="Images: nchw or nhwc.")]

DEFAULT_OUT = Path(OUT)

_IMAGE_STEPS = ("resize", "crop", "mean", "std", "channels", "layout")
_IDLE = ("no_cache", "no_locate")


def as_arguments(parsed: dict[str, Any]) -> dict[str, Any]:
    """A command's parameters as the arguments of the library's function, which mostly have the same names."""
    # A repeatable option that was not given arrives as an empty tuple.
    arguments = {
        name: None if value == () else value for name, value in parsed.items() if name not in (*_IMAGE_STEPS, *_IDLE)
    }
    if "preprocess" in parsed:
        arguments["preprocess"] = {"preset": parsed["preprocess"], **{name: parsed[name] for name in _IMAGE_STEPS}}
    if "config" in parsed and parsed["config"] is None and Path(CONFIG).is_file():
        arguments["config"] = CONFIG
    if "map" in parsed:
        pairs = [pair.partition("=") for item in parsed["map"] or () for pair in item.split(",")]
        if bad := [f"{ours}{theirs}" for ours, _, theirs in pairs if not ours or not theirs]:
            raise UsageError(f"--map '{bad[0]}' is not a pair. Write SOURCE_NAME=PORT_NAME.")
        arguments["map"] = {ours: theirs for ours, _, theirs in pairs}
    return arguments
