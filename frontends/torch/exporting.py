"""Translating through torch's exporters, with their optimizers off."""

import contextlib
import functools
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from convcheck.errors import Unsupported, brief, listing
from convcheck.evaluators import evaluate_constants
from convcheck.graph import storage
from convcheck.graph.finish import finish
from convcheck.graph.model import Graph, Node, add_note, all_nodes, name_of, reads, spec_of, vouch_for_shapes
from convcheck.graph.pin import pin
from convcheck.tensors import leaf_paths

from .caches import opened
from .calling import Calling
from .origins import WRAPPED, exported_origin, fx_origin, traced_origin

_OPSET = 20


class Flat(nn.Module):
    """The model with a flat list of tensors on either side, which is what exporters handle."""

    def __init__(self, module: nn.Module, calling: Calling, inputs: Sequence[str]) -> None:
        super().__init__()
        self.training = False
        self.add_module(WRAPPED, module)
        self.inputs = inputs
        self._bind = calling.bind

    @property
    def wrapped(self) -> nn.Module:
        return self.get_submodule(WRAPPED)

    def train(self, mode: bool = True) -> "Flat":
        """Exporters set the mode and restore it, which the module of an exported program refuses."""
        return self

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self._bind(dict(zip(self.inputs, tensors, strict=True)))
        leaves = [leaf for _, leaf in leaf_paths(opened(self.wrapped(*args, **kwargs)))]
        return tuple(leaf if isinstance(leaf, torch.Tensor) else torch.as_tensor(leaf) for leaf in leaves)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporters log pages to the stream that torch found on import, which may be the user's terminal."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def to_program(flat: Flat, tensors: tuple[torch.Tensor, ...]) -> torch.export.ExportedProgram:
    if isinstance(flat.wrapped, torch.jit.ScriptModule):
        from torch._export.converter import TS2EPConverter

        return TS2EPConverter(torch.jit.trace(flat, tensors, check_trace=False), tensors).convert()
    return torch.export.export(flat, tensors)


def to_graph(
    flat: Flat,
    tensors: tuple[torch.Tensor, ...],
    outputs: list[str],
    program: torch.export.ExportedProgram | None,
    any_batch: bool,
) -> Graph:
    if isinstance(flat.wrapped, torch.jit.ScriptModule):
        try:
            return _by_tracing(torch.jit.trace(flat, tensors, check_trace=False), tensors, flat.inputs, outputs)
        except Exception as error:
            raise Unsupported(f"torch cannot export the model to ONNX: {brief(error)}") from error
    if program is not None:
        # Exported directly, it keeps its dynamic dimensions. That fails if it returns Python constants.
        with contextlib.suppress(torch.onnx.OnnxExporterError, ValueError):
            return _by_export(program, (), flat.inputs, outputs)
    if any_batch and program is None:
        with contextlib.suppress(Exception):  # The model may tie its batch to other sizes in any way.
            return _with_named_batch(_by_export(_with_any_batch(flat, tensors), (), flat.inputs, outputs))
    try:
        return _by_export(flat, tensors, flat.inputs, outputs)
    except Exception as error:
        refusal = brief(_root_cause(error))
    try:
        graph = _by_tracing(flat, tensors, flat.inputs, outputs)
    except Exception as error:
        raise Unsupported(
            f"torch cannot export the model to ONNX: {_untranslatable(flat, tensors) or refusal}"
        ) from error
    add_note(graph, f"the graph is a trace, which keeps one path through the code, because of {refusal}")
    return graph


def as_translated(flat: Flat, tensors: tuple[torch.Tensor, ...]) -> torch.export.ExportedProgram:
    """The program whose operators the exporter translates, and after which it names the graph's values."""
    from torch.onnx._internal.exporter import _core

    return _core._prepare_exported_program_for_export(torch.export.export(flat, tensors), registry=_registry())


@functools.cache
def _registry() -> Any:
    from torch.onnx._internal.exporter import _registration

    return _registration.ONNXRegistry.from_torchlib(opset_version=_OPSET)


def _untranslatable(flat: Flat, tensors: tuple[torch.Tensor, ...]) -> str:
    """Every operator that the exporter lacks, with its origins. The exporter itself stops at the first."""
    from torch.onnx._internal.exporter._dispatching import dispatch

    try:
        nodes = as_translated(flat, tensors).graph.nodes
    except Exception:  # It did not get as far as the operators.
        return ""
    places: dict[str, dict[str, None]] = {}
    for node in nodes:
        if isinstance(node.target, torch._ops.OpOverload) and dispatch(node, _registry())[0] is None:
            origin = fx_origin(node)
            places.setdefault(origin.operator, {})[origin.place or node.name] = None
    return "; ".join(f"it lacks {operator} ({listing(found, 2)})" for operator, found in places.items())


def _with_any_batch(flat: Flat, tensors: tuple[torch.Tensor, ...]) -> torch.export.ExportedProgram:
    """torch.export takes a size of 1 to be fixed, so a single row is doubled."""
    rows = len(tensors[0])
    batched = [tensor.dim() > 0 and len(tensor) == rows for tensor in tensors]
    examples = tuple(torch.cat([t, t]) if b and rows == 1 else t for t, b in zip(tensors, batched, strict=True))
    batch = torch.export.Dim("batch")
    return torch.export.export(flat, examples, dynamic_shapes=(tuple({0: batch} if b else None for b in batched),))


def _with_named_batch(graph: Graph) -> Graph:
    symbol = (spec_of(graph.graph.inputs[0]).shape or ())[0]
    for value in [*graph.graph.inputs, *(value for node in all_nodes(graph) for value in node.outputs)]:
        if isinstance(symbol, str) and symbol in (sizes := spec_of(value).shape or ()):
            value.shape = ir.Shape(["batch" if size == symbol else size for size in sizes])
    return graph


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _by_export(model: Any, tensors: tuple[torch.Tensor, ...], inputs: Sequence[str], outputs: list[str]) -> Graph:
    # The optimizer is unsound: it deletes an added 1e-8, and merges clamps that do not overlap.
    exported = torch.onnx.export(model, tensors, opset_version=_OPSET, optimize=False, verbose=False)
    assert exported is not None
    vouch_for_shapes(exported.model)
    weights = {value.const_value for value in exported.model.graph.initializers.values()}
    graph = finish(_with_own_weight_names(exported.model), exported_origin, inputs, outputs)

    def spares(node: Node) -> bool:
        data = () if node.op_type == "Shape" else reads(node)[:1] if node.op_type == "CastLike" else reads(node)
        return any(value.const_value in weights for value in data)

    # The exporter spells out even an absent bias in a dozen nodes, behind which runtimes no longer see the layer.
    return pin(graph, {}, evaluate_constants, spares)


def _by_tracing(model: Any, tensors: tuple[torch.Tensor, ...], inputs: Sequence[str], outputs: list[str]) -> Graph:
    slots = [f"input:{position}" for position in range(len(tensors))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "traced.onnx")
        torch.onnx.export(
            model, tensors, str(path), input_names=slots, opset_version=_OPSET, dynamo=False, do_constant_folding=False
        )
        graph = ir.external_data.load_to_model(storage.load(path))
    # This exporter leaves out the inputs that the model does not use.
    kept = {value.name: value for value in graph.graph.inputs}
    graph.graph.inputs.clear()
    for slot, tensor in zip(slots, tensors, strict=True):
        dtype = ir.tensor_adapters.from_torch_dtype(tensor.dtype)
        graph.graph.inputs.append(kept.get(slot) or ir.val(slot, dtype, list(tensor.shape)))
    return finish(_with_own_weight_names(graph), traced_origin, inputs, outputs)


def _with_own_weight_names(graph: Graph) -> Graph:
    for value in list(graph.graph.initializers.values()):
        if (own := name_of(value).removeprefix(f"{WRAPPED}.")) not in graph.graph.initializers:
            value.name = own
    return graph
