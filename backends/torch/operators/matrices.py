"""Matrix products."""

import torch
from torch import Tensor

from .table import operator


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm", since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    if transA and a.dim() > 1:
        a = a.mT
    if transB:
        b = b.T
    if c is not None and a.dim() == 2:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    y = a @ b
    if alpha != 1:
        y = alpha * y
    if c is not None and beta != 0:
        y = y + beta * c
    return y.to(a.dtype)


@operator("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, xs)


@operator("Det")
def det(x: Tensor) -> Tensor:
    return torch.det(x)
