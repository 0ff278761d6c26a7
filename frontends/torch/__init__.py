"""The torch frontend: every form in which people keep a torch model."""

import sys
from pathlib import Path

from convcheck.plugins import LoadOptions, Source

from .sniffing import sniff

TORCHVISION = "torchvision:"


class TorchFrontend:
    reads = "a pickled torch module or checkpoint, TorchScript, .pt2, torchvision:NAME"

    def recognises(self, model: object) -> bool:
        if isinstance(model, Path):
            return model.is_file() and sniff(model) is not None
        if isinstance(model, str):
            return model.startswith(TORCHVISION)
        torch = sys.modules.get("torch")  # Whoever holds a torch model has imported torch.
        return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)

    def load(self, model: object, options: LoadOptions, example: object = None) -> Source:
        from . import loading

        if isinstance(model, Path):
            source = loading.from_file(model, options)
        elif isinstance(model, str):
            source = loading.from_torchvision(model.removeprefix(TORCHVISION), options)
        else:
            source = loading.from_live(model, options, example)
        return loading.with_options(source, options)
