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
    a, b = a.mT if transA and a.dim() > 1 else a, b.T if transB else b
    if c is not None and a.dim() == 2:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    y = a @ b if alpha == 1 else alpha * (a @ b)
    return (y if c is None or beta == 0 else y + beta * c).to(a.dtype)


@operator("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, xs)


@operator("Det")
def det(x: Tensor) -> Tensor:
    return torch.det(x)
