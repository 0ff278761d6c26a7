"""Conversion of NumPy arrays and ONNX element types to torch."""

import numpy as np
import onnx_ir as ir
import torch

from convcheck.tensors import BFLOAT16, Array

DTYPES = {
    ir.DataType.BOOL: torch.bool,
    ir.DataType.INT8: torch.int8,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.UINT16: torch.uint16,
    ir.DataType.UINT32: torch.uint32,
    ir.DataType.UINT64: torch.uint64,
    ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
}


def to_tensor(array: Array) -> torch.Tensor:
    """Copy an array into a tensor. Weights are read-only memory maps, which torch cannot wrap."""
    return share_as_tensor(np.array(array, order="C"))


def share_as_tensor(array: Array) -> torch.Tensor:
    """Return a tensor that shares the array's memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
