"""What this backend uses of ONNX Runtime beyond its documented API. tests/test_private_backends.py checks each item."""

KERNEL_EVENT_SUFFIX = "_kernel_time"
"""A profile names each kernel's event after its node, with this suffix."""

NCHWC_SUFFIX = "_nchwc"
"""The optimizer names a node that it converts to the blocked NCHWc layout after its output, with this suffix."""


def refusal_errors() -> tuple[type[Exception], ...]:
    """Return the exceptions with which ONNX Runtime refuses a graph. Only its binding module exports them."""
    from onnxruntime.capi import onnxruntime_pybind11_state as binding

    return binding.NotImplemented, binding.InvalidGraph, binding.InvalidArgument, binding.Fail
