"""Forward Fourier transforms. ONNX holds a complex number as a last axis of two, and a real one as an axis of one."""

from typing import Literal

import torch
from torch import Tensor

from .table import operator


@operator("DFT", since=20)
def dft(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: Literal[0] = 0, onesided: bool = False
) -> Tensor:
    numbers = torch.view_as_complex(x.double().contiguous()) if x.shape[-1] == 2 else x[..., 0].double()
    transform = torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(numbers, length, axis % x.dim())).to(x.dtype)


@operator("DFT", since=17)
def dft_17(
    x: Tensor, length: int | None = None, *, axis: int = 1, inverse: Literal[0] = 0, onesided: bool = False
) -> Tensor:
    return dft(x, length, axis, onesided=onesided)


@operator("STFT")
def stft(
    x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: bool = True
) -> Tensor:
    x = x if x.dim() == 3 else x[..., None]
    frames = x.unfold(1, length or (step if window is None else len(window)), step).mT
    return dft(frames if window is None else frames * window[:, None], onesided=onesided)
