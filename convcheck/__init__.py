"""Check that a ported neural network is still the same model."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# The plug-in folders are installed as subpackages from outside this folder.
__path__ = pkgutil.extend_path(__path__, __name__)

if TYPE_CHECKING:
    from convcheck.build.bundle import load_bundle
    from convcheck.commands.bench import bench
    from convcheck.commands.compare import assert_equivalent, compare
    from convcheck.commands.conformance import conformance
    from convcheck.commands.convert import convert
    from convcheck.commands.doctor import doctor
    from convcheck.commands.inspect import inspect
    from convcheck.commands.record import record
    from convcheck.commands.repair import repair
    from convcheck.commands.report import report
    from convcheck.commands.suite import suite
    from convcheck.commands.tune import tune
    from convcheck.errors import ConvcheckError, ConversionError, UsageError
    from convcheck.results import Check, Output, Report

__all__ = [
    "Check",
    "ConvcheckError",
    "ConversionError",
    "Output",
    "Report",
    "UsageError",
    "assert_equivalent",
    "bench",
    "compare",
    "conformance",
    "convert",
    "doctor",
    "inspect",
    "load_bundle",
    "record",
    "repair",
    "report",
    "suite",
    "tune",
]

# Names are imported on first use, so that `convcheck --help` does not wait for NumPy and ONNX.
_MODULES = {
    "Check": "results",
    "ConvcheckError": "errors",
    "ConversionError": "errors",
    "Output": "results",
    "Report": "results",
    "UsageError": "errors",
    "assert_equivalent": "commands.compare",
    "bench": "commands.bench",
    "compare": "commands.compare",
    "conformance": "commands.conformance",
    "convert": "commands.convert",
    "doctor": "commands.doctor",
    "inspect": "commands.inspect",
    "load_bundle": "build.bundle",
    "record": "commands.record",
    "repair": "commands.repair",
    "report": "commands.report",
    "suite": "commands.suite",
    "tune": "commands.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
