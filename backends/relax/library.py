"""A frontend for Relax libraries that the user compiled with `export_library`. They run, but have no graph."""

import hashlib
from pathlib import Path

from convcheck.errors import Unsupported, UsageError, brief
from convcheck.files import first_bytes
from convcheck.graph.model import Graph
from convcheck.plugins import Description, LoadOptions, Source
from convcheck.tensors import Tensors, TensorSpec, named_leaves

_MAGIC_NUMBERS = (b"\x7fELF", b"\xcf\xfa\xed\xfe")  # ELF and Mach-O
_SUFFIXES = (".so", ".dylib")


class RelaxLibraryFrontend:
    reads = "a compiled Relax library"

    def recognises(self, model: object) -> bool:
        return isinstance(model, Path) and model.is_file() and first_bytes(model, 4) in _MAGIC_NUMBERS

    def load(self, model: object, options: LoadOptions, example: object = None) -> Source:
        assert isinstance(model, Path)
        # A user who passes a .so file expects it to run, as with a .py file. One who passes model.onnx does not.
        if model.suffix not in _SUFFIXES and not options.trust_code:
            raise UsageError(f"{model} is native code, which runs as it loads. If you trust it, pass --trust-code.")
        return RelaxLibrary(model)


class RelaxLibrary(Source):
    """A compiled library, loaded into a virtual machine on the CPU."""

    def __init__(self, path: Path) -> None:
        import tvm
        from tvm import relax

        from .private_tvm import parameter_names

        self._path = path
        try:
            self._vm = relax.VirtualMachine(tvm.runtime.load_module(str(path.resolve())), tvm.cpu())
            self._inputs = parameter_names(self._vm, "main")
        except (RuntimeError, AttributeError, ValueError) as error:
            raise UsageError(
                f"{path} is not a Relax library with a function main for this machine ({brief(error)}). "
                "Write it with tvm.compile(module, target).export_library(path)."
            ) from error

    def describe(self) -> Description:
        # A library records the names of its parameters, but not their shapes.
        inputs = tuple(TensorSpec(str(name)) for name in self._inputs)
        return Description("relax", "Relax library", inputs, positional=True, libraries=("apache-tvm",))

    def fingerprint(self) -> str:
        return hashlib.sha256(self._path.read_bytes()).hexdigest()

    def run(self, inputs: Tensors) -> Tensors:
        import tvm

        from .machine import flatten_results

        arguments = [tvm.runtime.tensor(inputs[name]) for name in self._inputs]
        results = flatten_results(self._vm["main"](*arguments))
        return named_leaves(results[0] if len(results) == 1 else results, taken=inputs)

    def translate(self, inputs: Tensors) -> Graph:
        raise Unsupported("a compiled library has no graph")
