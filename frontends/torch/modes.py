"""Eval mode: for a while in a module, and for good in a graph that recorded training mode."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

_EVAL_VALUES = {"train": False, "training": False, "dropout_p": 0.0}


@contextlib.contextmanager
def evaluating(module: nn.Module, batch_statistics: bool = False) -> Iterator[None]:
    """Eval mode, after which the module has the modes and the buffers that it had.

    With `batch_statistics` BatchNorm is in training mode, but keeps no running ones.
    """
    norms = {n: n.track_running_stats for n in module.modules() if batch_statistics and isinstance(n, _BatchNorm)}
    modes = {layer: layer.training for layer in module.modules() if hasattr(layer, "training")}
    buffers = [
        (layer, name, buffer, buffer.clone())
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    # The fused path of torch's transformers cannot be exported, and it zeroes padded positions.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        for layer in modes:
            layer.training = False
        for norm in norms:
            norm.training, norm.track_running_stats = True, False
        yield
    finally:
        for norm, tracks in norms.items():
            norm.track_running_stats = tracks
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for layer, training in modes.items():
            layer.training = training
        for layer, name, buffer, saved in buffers:
            if getattr(layer, name) is not buffer:
                setattr(layer, name, buffer)
            if not torch.equal(buffer, saved):
                buffer.data = saved


def _training_arguments(arguments: dict[str, Any]) -> list[str]:
    """BatchNorm without running statistics uses those of the batch in eval mode too."""
    if "momentum" in arguments and arguments.get("running_mean") is None:
        return []
    return [name for name in _EVAL_VALUES if isinstance(arguments.get(name), bool | float) and arguments[name]]


def program_in_eval_mode(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """`program` itself if it is in eval mode already, or else a copy that is."""
    if not any(_training_nodes(program)):
        return program
    names = [node.name for node in program.graph.nodes]
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    for node, name in zip(program.graph.nodes, names, strict=True):  # Copying renames a node called `input`.
        node.name = name
    for node, position, name in list(_training_nodes(program)):
        if position < len(node.args):
            node.update_arg(position, _EVAL_VALUES[name])
        else:
            node.update_kwarg(name, _EVAL_VALUES[name])
    program.graph_module.recompile()
    return program


def _training_nodes(program: torch.export.ExportedProgram) -> Iterator[tuple[torch.fx.Node, int, str]]:
    for node in program.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            names = [argument.name for argument in node.target._schema.arguments]
            for name in _training_arguments(dict(zip(names, node.args, strict=False)) | dict(node.kwargs)):
                yield node, names.index(name), name


def put_script_in_eval_mode(script: torch.jit.ScriptModule) -> bool:
    """In place; says whether it was in training mode. A trace holds the mode as constants in its graphs."""
    was_training = any(getattr(layer, "training", False) for layer in script.modules())
    for layer in script.modules():
        for method in layer._c._method_names():  # type: ignore[union-attr, operator]
            graph = layer._c._get_method(method).graph  # type: ignore[union-attr, operator]
            for node in list(graph.nodes()):
                was_training |= _patch_script_node(node, graph)
    return was_training


def _patch_script_node(node: Any, graph: Any) -> bool:
    if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
        return False
    names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
    arguments = {
        name: value.toIValue() if value.node().kind() == "prim::Constant" else value
        for name, value in zip(names, node.inputs(), strict=False)
    }
    changed = _training_arguments(arguments)
    for name in changed:
        constant = graph.insertConstant(_EVAL_VALUES[name])
        constant.node().moveBefore(node)
        node.replaceInput(names.index(name), constant)
    return bool(changed)
