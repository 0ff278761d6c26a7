"""What a study of a quantized graph has found, in a form that can leave its worker."""

from dataclasses import dataclass

from convcheck.graph.origin import Origin
from convcheck.results import QuantizedLayer


@dataclass(frozen=True)
class LayerName:
    """A layer of the quantized graph, by the source's node if that is known."""

    node: str
    op: str
    origin: Origin
    port_origin: Origin

    def __str__(self) -> str:
        return f"{self.op} '{self.node}'" + (f" ({self.origin.place})" if self.origin.place else "")


@dataclass(frozen=True)
class WrongConstants:
    """A layer whose weights, bias or scales are not what rounding makes of the source's."""

    layer: LayerName
    hint: str


@dataclass(frozen=True)
class Tracing:
    """How a quantized graph's constants relate to the source's."""

    faults: tuple[WrongConstants, ...] = ()
    untraced: tuple[str, ...] = ()
    """The layers with quantized constants that the source has only in another form."""
    adjusted: int = 0
    """The number of layers whose constants the quantizer has moved further, and so lowered the loss."""


@dataclass(frozen=True)
class WrongKernel:
    """A layer that the runtime computes wrongly, on exact inputs."""

    layer: LayerName
    max_abs: float
    relative: float
    share: float
    """The share of its results that are wrong."""
    cause: str


@dataclass(frozen=True)
class BadScale:
    layer: LayerName
    readers: tuple[LayerName, ...]
    hint: str
    bits_lost: float


@dataclass(frozen=True)
class Weighing:
    """What each quantizer costs on the samples."""

    layers: tuple[QuantizedLayer, ...]
    """Ranked by the error that each causes in the outputs."""
    names: tuple[LayerName, ...]
    """One for each of `layers`."""
    bad_scales: tuple[BadScale, ...]
    """Those that lose over two bits, if mending them would take away most of the error. The worst comes first."""
    gain_db: float
    """What mending them would add to the SNR."""
    misfitting_inputs: tuple[str, ...]
    """A description of each input whose own quantizer does not suit the samples."""
