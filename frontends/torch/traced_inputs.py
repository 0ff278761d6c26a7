"""Reading the input shapes that a TorchScript archive was traced with."""

import dataclasses
import io
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convcheck.tensors import TensorSpec

from . import private

_STORAGE_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
}


def read_traced_inputs(archive: Path | io.BytesIO, inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...] | None:
    """Read the traced shapes and dtypes, under the names of `inputs`. Return None unless each input has a tensor."""
    with zipfile.ZipFile(archive) as members:
        name = next((name for name in members.namelist() if name.endswith("/traced_inputs.pkl")), None)
        if name is None:
            return None
        try:
            traced = _ShapeReader(io.BytesIO(members.read(name))).load().get("forward", [])
        except pickle.UnpicklingError:
            return None
    if len(traced) != len(inputs) or not all(isinstance(spec, TensorSpec) for spec in traced):
        return None
    return tuple(dataclasses.replace(spec, name=named.name) for spec, named in zip(traced, inputs, strict=True))


class _ShapeReader(pickle.Unpickler):
    """An unpickler that reads each tensor as a `TensorSpec`, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if name == private.TENSOR_REBUILDER:
            return lambda dtype, _offset, shape, *_: TensorSpec("", tuple(shape), dtype)
        if name in ("restore_type_tag", "OrderedDict"):
            return lambda value=None, *_: value
        if name.removesuffix("Storage") in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name.removesuffix("Storage")]
        raise pickle.UnpicklingError(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        """Read a storage as its dtype. The id's second item is the storage's class, as `find_class` resolved it."""
        return pid[1]
