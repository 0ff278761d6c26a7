"""One quantized port, and the verdict that it should get."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from convcheck.results import Check
from convcheck.tensors import Array

Kind = Literal["healthy", "miscalibrated", "buggy"]
KINDS: tuple[Kind, ...] = ("healthy", "miscalibrated", "buggy")
_STAGES = {"miscalibrated": "calibration", "buggy": "port"}


@dataclass(frozen=True)
class Trial:
    path: Path
    kind: Kind
    form: str
    fault: str = ""
    modules: tuple[str, ...] = ()
    """The source's modules that the converter has fused into the layer with the fault."""

    def has_right_status(self, check: Check) -> bool:
        return check.status == ("pass" if self.kind == "healthy" else "fail")

    def is_explained(self, check: Check) -> bool:
        """Tell whether the first culprit has the right stage and layer. A healthy port must have none."""
        if self.kind == "healthy" or not check.culprits:
            return self.kind == "healthy" and check.passed
        first = check.culprits[0]
        return first.stage == _STAGES[self.kind] and first.module in self.modules


@dataclass(frozen=True)
class Batch:
    """The ports of one model."""

    model: object
    images: Array
    """Data that no quantizer has seen."""
    labels: Array | None
    trials: list[Trial]
