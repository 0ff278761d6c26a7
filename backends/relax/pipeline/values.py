"""What the rewrite knows about each value of `main`: its contents, or how to compute it in either layout.

"NHWC" stands for channels-last at any rank: the second axis is moved to the end.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from tvm import relax

from convcheck.tensors import Array

from .gemm import Window
from .sizes import Size

KERNEL_DTYPES = ("float32", "float64")
"""The dtypes that our kernels compute in."""

Label = tuple[str, ...]
"""The ids of the graph nodes that a variable computes."""
Labels = dict[str, Label]
"""The label of each variable of `main`, by the variable's name."""


def nhwc_order(rank: int) -> list[int]:
    """Return the permutation from NCHW to NHWC."""
    return [0, *range(2, rank), 1]


def integers(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(int, values))


@dataclass
class LazyTensor:
    """A tensor of known shape, held in at least one of the forms below. `Emitter` makes a layout on first use."""

    shape: tuple[Size, ...]
    """The shape in the original layout."""
    dtype: str
    original: Any = None
    """The Relax expression in the layout that the imported module has."""
    nhwc: Any = None
    """The Relax expression in NHWC."""
    array: Array | None = None
    """The contents, if the tensor is a constant."""
    convolution: "PendingConvolution | None" = None
    padding: "tuple[LazyTensor, tuple[int, ...]] | None" = None
    """A feature map and the zero padding to add to it, in the order of `Window.pads`."""
    transpose: "tuple[LazyTensor, list[int]] | None" = None
    """Another tensor and the permutation to apply to it."""
    view: "MatrixView | None" = None
    """What a product may read in its place. This is never its only form."""
    strided: "StridedView | None" = None
    """Likewise for attention, if the sizes are fixed."""
    scores: "Scores | None" = None
    """What it is within an attention. Nor is this ever its only form."""

    @property
    def prefers_nhwc(self) -> bool:
        """Whether the NHWC form is available without a transpose."""
        if self.nhwc is not None or self.convolution is not None:
            return True
        return self.padding is not None and self.padding[0].prefers_nhwc


@dataclass(frozen=True)
class MatrixView:
    """The matrices in the last two axes of `source`, in their order, each so many times."""

    source: LazyTensor
    repeats: int = 1
    is_transposed: bool = False
    scale: float | None = None


@dataclass(frozen=True)
class StridedView:
    """Elements of `source`, at so many steps from each other along each axis, times `scale`."""

    source: LazyTensor
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    offset: int = 0
    scale: float = 1.0


@dataclass(frozen=True)
class Scores:
    """`queries @ keys * scale + mask`, or something that attention computes from that."""

    queries: LazyTensor
    keys: LazyTensor
    shape: tuple[Size, ...]
    scale: float = 1.0
    mask: LazyTensor | None = None
    stage: Literal["raw", "weights", "nan", "guarded"] = "raw"
    """`weights` is their softmax, `nan` the test of `tested` for NaN, and `guarded` has zeros in those places."""
    tested: LazyTensor | None = None
    label: Label = ()


@dataclass(frozen=True)
class PendingConvolution:
    """A convolution that is not emitted yet, so that a following scale and shift can be folded into it."""

    x: LazyTensor
    weights: Array
    groups: int
    window: Window
    label: Label
    scale: Array | None = None
    """The factor for each output channel, in float64."""
    shift: Array | None = None
    """The offset for each output channel, in float64. It is added after scaling."""

    def scaled(self, scale: Array, label: Label = ()) -> "PendingConvolution":
        """Fold in a multiplication by `scale`, which the nodes in `label` compute."""
        total_scale = scale if self.scale is None else self.scale * scale
        total_shift = None if self.shift is None else self.shift * scale
        return replace(self, label=self.label + label, scale=total_scale, shift=total_shift)

    def shifted(self, shift: Array, label: Label = ()) -> "PendingConvolution":
        """Fold in an addition of `shift`, which the nodes in `label` compute."""
        total_shift = shift if self.shift is None else self.shift + shift
        return replace(self, label=self.label + label, shift=total_shift)


@dataclass(frozen=True)
class Operation:
    """The call that a rule rewrites, with the shape and dtype of its result."""

    name: str
    """The operator's name without `relax.`, such as `nn.conv2d`."""
    call: relax.Call
    shape: tuple[Size, ...]
    dtype: str
    is_only_user: bool
    """Whether this is the only use of the first operand as an argument of a call."""

    @property
    def attrs(self) -> Any:
        return self.call.attrs

    def result(self, **forms: Any) -> LazyTensor:
        """Make the result tensor from some of the forms of `LazyTensor`."""
        return LazyTensor(self.shape, self.dtype, **forms)
