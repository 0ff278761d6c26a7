"""The options that commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str,
    Argument(metavar="MODEL", help="An ONNX or torch file, file.py:function, or torchvision:NAME.", show_default=False),
]
Data = Annotated[str | None, Option(metavar="PATH", help="A .npy or .npz file. Without it, inputs are generated.")]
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
Out = Annotated[Path, Option(metavar="DIR", help="The folder for report.json, report.html and the log.")]

DEFAULT_OUT = Path("convcheck-out")
