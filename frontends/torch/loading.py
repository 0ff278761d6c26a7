"""Loading each form of a torch model as a source."""

import importlib.util
import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from convcheck.errors import UsageError, brief, listing
from convcheck.plugins import LoadOptions

from . import calling, private
from .code_scan import scan_program, scan_torchscript
from .formats import detect_format
from .running.eval_mode import program_in_eval_mode, put_script_in_eval_mode
from .source import TorchSource
from .traced_inputs import read_traced_inputs
from .unpickling import load_pickle
from .weights import apply_weights, find_state_dict, read_weights

_ONLY_WEIGHTS = (
    "{path} holds weights but no model. Name the architecture too, as in: "
    "convcheck compare torchvision:NAME --weights {path} (or file.py:function in place of torchvision:NAME)."
)


def from_file(path: Path, options: LoadOptions) -> TorchSource:
    form = detect_format(path)
    if form == "safetensors":
        raise UsageError(_ONLY_WEIGHTS.format(path=path))
    if form == "damaged zip":
        raise UsageError(f"{path} starts like a torch archive but is cut short. Save or download it again.")
    if form in ("pickle", "legacy pickle"):
        module, kind = _find_module(load_pickle(path, options.trust_code), path)
        return _from_module(module, kind, options)
    try:
        if not options.trust_code:
            scan = scan_program if form == "program" else scan_torchscript
            scan(path)
        with path.open("rb") as file:  # Given a path, torch.export.load would insist on the suffix .pt2.
            loaded: Any = torch.export.load(file) if form == "program" else torch.jit.load(file, map_location="cpu")
    except UsageError:
        raise
    except (RuntimeError, ValueError, KeyError, AssertionError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"torch cannot load {path} ({brief(error)}). Save it again, with torch {torch.__version__}."
        ) from error
    return _from_program(loaded) if form == "program" else _from_script(loaded, None, path, options)


def from_torchvision(name: str, options: LoadOptions) -> TorchSource:
    if not importlib.util.find_spec("torchvision"):
        version = torch.__version__.partition("+")[0]
        raise UsageError(f"torchvision:{name} needs torchvision. Run pip install torchvision torch=={version}.")
    from .zoo import build_architecture  # torchvision takes a second to import

    if options.weights is None:
        note = "its weights are random and seeded; pass --weights FILE to check trained ones"
        return _from_module(build_architecture(name, None), "torchvision model", options, notes=(note,))
    weights = read_weights(options.weights, options.trust_code)
    module = build_architecture(name, weights)
    apply_weights(module, weights, options.weights)
    return _from_module(module, "torchvision model", options)


def from_hugging_face(location: Path | str, options: LoadOptions) -> TorchSource:
    if not importlib.util.find_spec("transformers"):
        raise UsageError(f'{location} needs transformers. Run pip install ".[huggingface]" in the convcheck checkout.')
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from .hugging_face.source import load

    return load(location, options)


def from_live(model: Any, options: LoadOptions, example: object) -> TorchSource:
    """Load a module or an exported program that is already in memory."""
    if options.weights is not None:
        if not isinstance(model, nn.Module):
            raise UsageError("--weights needs a function that returns an nn.Module. Leave it out.")
        apply_weights(model, read_weights(options.weights, options.trust_code), options.weights)
    if isinstance(model, torch.export.ExportedProgram):
        return _from_program(model)
    if isinstance(model, torch.jit.ScriptModule):
        # Eval mode may have to edit the graphs, which even a deep copy would share with the user's module.
        buffer = io.BytesIO()
        torch.jit.save(model, buffer)
        buffer.seek(0)
        return _from_script(torch.jit.load(buffer), example, buffer, options)
    return _from_module(model, "nn.Module", options, example)


def _find_module(loaded: Any, path: Path) -> tuple[nn.Module, str]:
    """Find the model in what `torch.load` returned. Return it, with the kind of file for the report."""
    if isinstance(loaded, nn.Module):
        return loaded, "pickled torch module"
    entries = loaded.items() if isinstance(loaded, Mapping) else ()
    modules = {key: value for key, value in entries if isinstance(value, nn.Module)}
    # A checkpoint may hold the loss function too, so modules that have weights are preferred.
    modules = {key: module for key, module in modules.items() if module.state_dict()} or modules
    if len(modules) > 1 and "model" not in modules:
        raise UsageError(
            f"{path} holds several modules ({listing(map(str, modules))}). Save only the one that you want to check."
        )
    if modules:
        key = "model" if "model" in modules else next(iter(modules))
        return modules[key], f"torch checkpoint, entry '{key}'"
    if find_state_dict(loaded) is not None:
        raise UsageError(_ONLY_WEIGHTS.format(path=path))
    raise UsageError(f"{path} holds a {type(loaded).__name__} and no model. Save one with torch.save(model, path).")


def _from_module(
    module: nn.Module, kind: str, options: LoadOptions, example: object = None, notes: tuple[str, ...] = ()
) -> TorchSource:
    wrapped = module
    module = private.unwrap_compiled(module)
    if isinstance(module, nn.DataParallel):
        module = private.unwrap_compiled(module.module)
    was_training = any(layer.training for layer in module.modules())
    convention = calling.of_module(module, example, options.arguments)
    return TorchSource(module, convention, kind, notes, was_training=was_training, wrapped=wrapped)


def _from_script(
    script: torch.jit.ScriptModule, example: object, archive: Path | io.BytesIO, options: LoadOptions
) -> TorchSource:
    if not hasattr(script, "forward"):
        raise UsageError("the TorchScript module has no forward method. Save a module that has one.")
    was_training = put_script_in_eval_mode(script)
    convention = calling.of_module(script, example, options.arguments)
    traced_inputs = read_traced_inputs(archive, convention.inputs)
    return TorchSource(script, convention, "TorchScript", was_training=was_training, traced_inputs=traced_inputs)


def _from_program(original: torch.export.ExportedProgram) -> TorchSource:
    program = program_in_eval_mode(original)
    was_training = program is not original
    return TorchSource(
        program.module(), calling.of_program(program), "exported program", was_training=was_training, program=program
    )
