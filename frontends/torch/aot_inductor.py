"""A package that AOTInductor has compiled. It can be run, but has no graph."""

import os
import zipfile
from pathlib import Path

import torch

from convcheck.errors import Unsupported, UsageError, brief, listing
from convcheck.graph.model import Graph
from convcheck.plugins import Description, Source
from convcheck.tensors import Tensors, TensorSpec, named_leaves, to_array

from . import private
from .calling import to_tensor


class PackageSource(Source):
    def __init__(self, path: Path, trust_code: bool) -> None:
        if not trust_code:
            with zipfile.ZipFile(path) as archive:
                libraries = listing(Path(name).name for name in archive.namelist() if name.endswith(".so"))
            raise UsageError(
                f"{path} is an AOTInductor package, and loading it runs its compiled code ({libraries}). "
                "If you trust it, pass --trust-code."
            )
        # Unless it checks them, it reads past an input that has another shape than it was compiled for.
        os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
        try:
            self._package = private.load_package(path)
        except RuntimeError as error:
            raise UsageError(f"torch cannot load {path} ({brief(error)}). Compile it again on this machine.") from error
        self._device = torch.device(private.package_device(self._package))
        paths, self._structure = private.package_inputs(self._package)
        self._names = [".".join(map(str, keys if kind else ("args", *keys))) for kind, *keys in paths]

    def describe(self) -> Description:
        inputs = tuple(TensorSpec(name, optional=position > 0) for position, name in enumerate(self._names))
        is_positional = all(name.startswith("args.") and name.count(".") == 1 for name in self._names)
        return Description("torch", "AOTInductor package", inputs, positional=is_positional, libraries=("torch",))

    def run(self, inputs: Tensors) -> Tensors:
        # An argument that is no tensor has been compiled in, and is skipped.
        leaves = [to_tensor(inputs[name], self._device) if name in inputs else None for name in self._names]
        args, kwargs = private.unflatten(leaves, self._structure)
        results = named_leaves(self._package(*args, **kwargs), taken=inputs)
        return {name: to_array(leaf).copy() for name, leaf in results.items()}

    def translate(self, inputs: Tensors) -> Graph:
        raise Unsupported("an AOTInductor package has no graph")
