"""Fourier transforms. In ONNX the last axis has size 2 for a complex signal, and 1 for a real one."""

import torch
from torch import Tensor

from .table import operator


@operator("DFT", since=20)
def dft(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: bool = False, onesided: bool = False
) -> Tensor:
    signal = torch.view_as_complex(x.double().contiguous()) if x.shape[-1] == 2 else x[..., 0].double()
    if inverse and onesided:
        samples: Tensor = torch.fft.irfft(signal, length, axis % x.dim())
        return samples[..., None].to(x.dtype)
    forward = torch.fft.rfft if onesided else torch.fft.fft
    transform = torch.fft.ifft if inverse else forward
    return torch.view_as_real(transform(signal, length, axis % x.dim())).to(x.dtype)


@operator("DFT", since=17)
def dft_17(
    x: Tensor, length: int | None = None, *, axis: int = 1, inverse: bool = False, onesided: bool = False
) -> Tensor:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: bool = True
) -> Tensor:
    if x.dim() != 3:
        x = x[..., None]
    if not length:
        length = step if window is None else len(window)
    frames = x.unfold(1, length, step).mT
    if window is not None:
        frames = frames * window[:, None]
    return dft(frames, onesided=onesided)
