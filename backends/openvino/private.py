"""What this backend uses of OpenVINO beyond its documented API. tests/test_private_backends.py checks each item."""

import sys
from typing import Any

BLOCKED_MODULES = ("openvino_telemetry", "openvino.tools.ovc")
"""Importing OpenVINO imports the second of these, which sends a usage event through the first."""


def block_telemetry() -> None:
    """Make the imports of `BLOCKED_MODULES` fail, which OpenVINO tolerates. Call this before importing OpenVINO."""
    for name in BLOCKED_MODULES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def is_placeholder(operator: Any) -> bool:
    """Return whether `operator` stands in for a node that OpenVINO's ONNX frontend could not convert."""
    type_name = operator.get_type_name()
    return "FrameworkNode" in type_name or "NotSupported" in type_name
