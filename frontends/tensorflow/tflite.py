"""A .tflite file as a source. LiteRT runs a reference on its built-in kernels, and a port with its delegates."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from convcheck.errors import Unsupported, UsageError, brief, listing
from convcheck.graph.model import Graph
from convcheck.graph.quantized.ends import Scaling
from convcheck.plugins import Description, Intermediate, Source
from convcheck.tensors import Array, Tensors, TensorSpec

from .calling import with_named_batch
from .layers import scope_origin
from .translating import from_tflite


class TFLiteSource(Source):
    def __init__(
        self, path: Path, signature: str | None, is_port: bool = False, keep_intermediates: bool = False
    ) -> None:
        self._path = path
        try:
            resolver = OpResolverType.AUTO if is_port else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            self._interpreter = Interpreter(
                str(path), experimental_op_resolver_type=resolver, experimental_preserve_all_tensors=keep_intermediates
            )
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise UsageError(f"LiteRT cannot load {path} ({brief(error)}). Convert it again.") from error
        self._inputs = {detail["name"]: detail for detail in self._interpreter.get_input_details()}
        self._outputs = {detail["name"]: detail for detail in self._interpreter.get_output_details()}
        names = list(self._interpreter.get_signature_list())
        if signature is not None and [signature] != names[:1]:
            raise UsageError(
                f"only the first signature of {path} can be checked. Its signatures are: {listing(names) or 'none'}."
            )
        if len(names) == 1:  # A signature keeps the input and output names from before the conversion.
            runner = self._interpreter.get_signature_runner()
            self._inputs = runner.get_input_details()
            self._outputs = runner.get_output_details()

    def describe(self) -> Description:
        specs = tuple(_spec(name, detail) for name, detail in self._inputs.items())
        return Description(
            "litert",
            "TFLite",
            specs,
            libraries=("ai-edge-litert", "tf2onnx"),
            took=("signature",),
            is_quantized=any(_scales_of(detail).size for detail in self._interpreter.get_tensor_details()),
            input_scalings=_scalings(self._inputs),
            output_scalings=_scalings(self._outputs),
        )

    def fingerprint(self) -> str:
        return hashlib.sha256(self._path.read_bytes()).hexdigest()

    def run(self, inputs: Tensors) -> Tensors:
        for name, detail in self._inputs.items():
            self._interpreter.resize_tensor_input(detail["index"], inputs[name].shape)
        self._interpreter.allocate_tensors()
        self._interpreter.reset_all_variables()
        for name, detail in self._inputs.items():
            self._interpreter.set_tensor(detail["index"], inputs[name])
        self._interpreter.invoke()
        return {name: self._interpreter.get_tensor(detail["index"]) for name, detail in self._outputs.items()}

    def intermediates(self, inputs: Tensors) -> Iterator[Intermediate]:
        source = TFLiteSource(self._path, None, keep_intermediates=True)
        source.run(inputs)
        for detail in source._interpreter.get_tensor_details():
            with contextlib.suppress(ValueError):  # A scratch tensor has no contents.
                array = source._interpreter.get_tensor(detail["index"])
                yield Intermediate(detail["name"], scope_origin(detail["name"], ""), array)

    def translate(self, inputs: Tensors) -> Graph:
        try:
            return from_tflite(self._path, _tensor_names(self._inputs), _tensor_names(self._outputs))
        except Exception as error:
            raise Unsupported(f"tf2onnx cannot translate the model: {brief(error)}") from error


def _tensor_names(details: dict[str, Any]) -> dict[str, str]:
    """Map the name of each input or output to the name of its tensor in the file."""
    return {name: detail["name"] for name, detail in details.items()}


def _scales_of(detail: dict[str, Any]) -> Array:
    return np.asarray(detail["quantization_parameters"]["scales"])


def _scalings(details: dict[str, Any]) -> dict[str, Scaling]:
    return {
        name: Scaling(detail["quantization"][0], detail["quantization"][1], np.dtype(detail["dtype"]).name)
        for name, detail in details.items()
        if _scales_of(detail).size == 1 and np.dtype(detail["dtype"]).kind in "iu"
    }


def _spec(name: str, detail: dict[str, Any]) -> TensorSpec:
    sizes = [size if size >= 0 else None for size in detail["shape_signature"].tolist()]
    return TensorSpec(name, with_named_batch(sizes), np.dtype(detail["dtype"]).name)
