"""From each form of a torch model to a source."""

import dataclasses
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from convcheck.errors import UsageError, brief, listing
from convcheck.plugins import LoadOptions

from . import calling
from .guessing import traced_inputs
from .modes import program_in_eval_mode, put_script_in_eval_mode
from .sniffing import sniff
from .source import TorchSource
from .unpickling import load_pickle
from .vetting import vet_program, vet_torchscript
from .weights import apply_weights, find_state_dict, read_weights

_EVAL_NOTE = "the model was in training mode; it is compared in eval mode"
_TRAINING_NOTE = "BatchNorm uses the statistics of each batch; dropout stays off, since its noise cannot be matched"
_ONLY_WEIGHTS = (
    "{path} holds weights but no model. Name the architecture too, as in: "
    "convcheck compare torchvision:NAME --weights {path} (or file.py:function in place of torchvision:NAME)."
)


def from_file(path: Path, options: LoadOptions) -> TorchSource:
    form = sniff(path)
    if form == "safetensors":
        raise UsageError(_ONLY_WEIGHTS.format(path=path))
    if form == "damaged zip":
        raise UsageError(f"{path} starts like a torch archive but is cut short. Save or download it again.")
    if form in ("pickle", "legacy pickle"):
        module, kind = _find_module(load_pickle(path, options.trust_code), path)
        return _from_module(module, kind)
    try:
        if not options.trust_code:
            (vet_program if form == "program" else vet_torchscript)(path)
        with path.open("rb") as file:  # Given a path, torch.export.load goes by its suffix.
            loaded: Any = torch.export.load(file) if form == "program" else torch.jit.load(file, map_location="cpu")
    except UsageError:
        raise
    except (RuntimeError, ValueError, KeyError, AssertionError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"torch cannot load {path} ({brief(error)}). Save it again, with torch {torch.__version__}."
        ) from error
    return _from_program(loaded) if form == "program" else _from_script(loaded, None, path)


def from_torchvision(name: str, options: LoadOptions) -> TorchSource:
    from .zoo import build_architecture  # torchvision takes a second to import

    weights = None if options.weights is None else read_weights(options.weights, options.trust_code)
    module = build_architecture(name, weights)
    if weights is None or options.weights is None:
        note = "its weights are random and seeded; pass --weights FILE to check trained ones"
        return _from_module(module, "torchvision model", notes=(note,))
    apply_weights(module, weights, options.weights)
    return _from_module(module, "torchvision model")


def from_live(model: Any, options: LoadOptions, example: object) -> TorchSource:
    if options.weights is not None:
        if not isinstance(model, nn.Module):
            raise UsageError("--weights needs a function that returns an nn.Module. Leave it out.")
        apply_weights(model, read_weights(options.weights, options.trust_code), options.weights)
    if isinstance(model, torch.export.ExportedProgram):
        return _from_program(model)
    if isinstance(model, torch.jit.ScriptModule):
        # Even a deep copy shares its graphs with the original, and eval mode may have to change those.
        torch.jit.save(model, buffer := io.BytesIO())
        buffer.seek(0)
        return _from_script(torch.jit.load(buffer), example, buffer)
    return _from_module(model, "nn.Module", example)


def with_options(source: TorchSource, options: LoadOptions) -> TorchSource:
    notes = (*(note for note in source.notes if note != _EVAL_NOTE), _TRAINING_NOTE)
    return dataclasses.replace(source, options=options, notes=notes if options.training else source.notes)


def _find_module(loaded: Any, path: Path) -> tuple[nn.Module, str]:
    if isinstance(loaded, nn.Module):
        return loaded, "pickled torch module"
    entries = loaded.items() if isinstance(loaded, Mapping) else ()
    modules = {key: value for key, value in entries if isinstance(value, nn.Module)}
    # A checkpoint may keep its loss beside the model.
    modules = {key: module for key, module in modules.items() if module.state_dict()} or modules
    if len(modules) > 1 and "model" not in modules:
        raise UsageError(f"{path} holds several modules ({listing(map(str, modules))}). Save the one to check alone.")
    if modules:
        key = "model" if "model" in modules else next(iter(modules))
        return modules[key], f"torch checkpoint, entry '{key}'"
    if find_state_dict(loaded) is not None:
        raise UsageError(_ONLY_WEIGHTS.format(path=path))
    raise UsageError(f"{path} holds a {type(loaded).__name__} and no model. Save one with torch.save(model, path).")


def _from_module(module: nn.Module, kind: str, example: object = None, notes: tuple[str, ...] = ()) -> TorchSource:
    module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
    if isinstance(module, nn.DataParallel):
        module = module.module
    in_training = any(layer.training for layer in module.modules())
    return TorchSource(module, calling.of_module(module, example), kind, notes + (_EVAL_NOTE,) * in_training)


def _from_script(script: torch.jit.ScriptModule, example: object, archive: Path | io.BytesIO) -> TorchSource:
    if not hasattr(script, "forward"):
        raise UsageError("the TorchScript module has no forward method. Save one that has.")
    notes = (_EVAL_NOTE,) * put_script_in_eval_mode(script)
    how = calling.of_module(script, example)
    return TorchSource(script, how, "TorchScript", notes, traced=traced_inputs(archive, how.inputs))


def _from_program(program: torch.export.ExportedProgram) -> TorchSource:
    in_eval = program_in_eval_mode(program)
    notes = (_EVAL_NOTE,) * (in_eval is not program)
    return TorchSource(in_eval.module(), calling.of_program(in_eval), "exported program", notes, program=in_eval)
