"""Measuring the error of a long float32 sum.

On random data the roundings cancel. On constant data, or where small terms follow a large one, they all go one way,
and the error is up to a thousand times as large. Only the data can tell which.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convcheck.graph.model import Node, attribute

_LANES = (1, 8)
"""The numbers of partial sums that are tried: a plain loop, and one that uses vectors."""
_PICKS = 4
"""The rows, and the columns, of a product that are tried."""
_NORMALIZATIONS = frozenset({"LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization"})


def measured_error(node: Node, arguments: list[Any], terms: int) -> float | None:
    """Add up the node's terms in float32, and return the largest relative error. None if they cannot be listed."""
    tables = _tables_of_terms(node, arguments, terms)
    if not tables:
        return None
    return max(_relative_error(table.reshape(-1, table.shape[-1]), lanes) for table in tables for lanes in _LANES)


def _relative_error(rows: Tensor, lanes: int) -> float:
    # torch's cumsum accumulates in float64, and NumPy's in the array's own type.
    terms = rows.float().nan_to_num(0, 0, 0).numpy()
    terms = terms[:, : terms.shape[1] // lanes * lanes].reshape(len(terms), -1, lanes)
    with np.errstate(all="ignore"):
        exact = np.cumsum(terms, 1, np.float64)
        errors = np.abs((np.cumsum(terms, 1) - exact).sum(2)).max(1, initial=0)
        sizes = np.maximum(np.abs(exact[:, -1].sum(1)), np.sqrt(np.square(terms, dtype=np.float64).sum((1, 2))))
        return float(np.nan_to_num(errors / sizes, nan=0, posinf=0).max(initial=0))


def _tables_of_terms(node: Node, arguments: list[Any], terms: int) -> list[Tensor]:
    """List the terms of the node's sums, or of a few of them, with each sum's along the last axis."""
    x: Tensor = arguments[0]
    if not x.numel():
        return []
    match node.op_type:
        case "MatMul":
            other = arguments[1]
            return [_products(x, other.mT if other.dim() > 1 else other)]
        case "Gemm":
            a = x.T if attribute(node, "transA", 0) else x
            return [_products(a, arguments[1] if attribute(node, "transB", 0) else arguments[1].T)]
        case "Conv":
            return _convolution_terms(x, arguments[1])
        case "Softmax" | "LogSoftmax":
            return [_along(x, [attribute(node, "axis", -1)]).softmax(-1)]
        case "ReduceLogSumExp":
            return [_along(x, _reduced_axes(node, arguments)).softmax(-1)]
        case "ReduceSum" | "ReduceMean" | "ReduceLogSum":
            return [_along(x, _reduced_axes(node, arguments))]
        case "ReduceL1":
            return [_along(x, _reduced_axes(node, arguments)).abs()]
        case "ReduceL2" | "ReduceSumSquare":
            return [_along(x, _reduced_axes(node, arguments)).square()]
        case "LpNormalization":
            return [_along(x, [attribute(node, "axis", -1)]).abs() ** attribute(node, "p", 2)]
        case "GlobalAveragePool" | "AveragePool":
            return [x.flatten(2)[..., :terms]]
        case "CumSum":
            return [_along(x, [arguments[1]])]
        case "MeanVarianceNormalization":
            return _moment_terms(_along(x, attribute(node, "axes", (0, 2, 3))))
        case "BatchNormalization":
            return _moment_terms(x.transpose(0, 1).flatten(1))
        case name if name in _NORMALIZATIONS:
            return _moment_terms(x.reshape(-1, terms))
    return []


def _moment_terms(rows: Tensor) -> list[Tensor]:
    return [rows, rows.square(), (rows - rows.mean(-1, keepdim=True)).square()]


def _reduced_axes(node: Node, arguments: list[Any]) -> Sequence[int]:
    axes = arguments[1] if len(arguments) > 1 else attribute(node, "axes")
    return axes or range(arguments[0].dim())


def _along(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Move `axes` to the end, and merge them into one."""
    ordered = sorted(axis % x.dim() for axis in axes)
    kept = x.dim() - len(ordered)
    return x.movedim(ordered, list(range(kept, x.dim()))).flatten(kept)


def _products(a: Tensor, b: Tensor) -> Tensor:
    """Multiply a few rows of `a` with a few rows of `b`, element by element."""
    return _some_rows(a)[:, None] * _some_rows(b)


def _some_rows(x: Tensor) -> Tensor:
    if x.dim() == 1:
        return x[None]
    count = x.shape[:-1].numel()
    picks = torch.linspace(0, count - 1, min(count, _PICKS), dtype=torch.float64).long()
    return x[torch.unravel_index(picks, x.shape[:-1])]


def _convolution_terms(x: Tensor, weight: Tensor) -> list[Tensor]:
    """List the terms at the centre of each map. A kernel that is larger than the map is cut to fit."""
    patch = x[:, : weight.shape[1]]
    for axis in range(2, x.dim()):
        size = min(x.shape[axis], weight.shape[axis])
        patch = patch.narrow(axis, (x.shape[axis] - size) // 2, size)
        weight = weight.narrow(axis, 0, size)
    return [_products(patch.flatten(1), weight[:_PICKS].flatten(1))]
