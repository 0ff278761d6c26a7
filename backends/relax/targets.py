"""Making the TVM target that the options name, and checking that this machine can run it."""

import importlib.util
import json
from collections.abc import Sequence

import tvm

from convcheck.errors import Unavailable, UsageError, brief


def this_cpu() -> tvm.target.Target:
    return tvm.target.Target({"kind": "llvm", "mcpu": str(tvm.target.codegen.llvm_get_system_cpu())})


def cpu_target(mtriple: str, mcpu: str, mattr: Sequence[str]) -> tvm.target.Target:
    """Make an LLVM target from the options of the same names. Empty ones are left out."""
    options = {"kind": "llvm", "mtriple": mtriple, "mcpu": mcpu, "mattr": [f"+{feature}" for feature in mattr]}
    config = {key: value for key, value in options.items() if value}
    return parse_target(json.dumps(config), needs_device=False)


def parse_target(text: str, needs_device: bool) -> tvm.target.Target:
    """Make a target from a kind, a tag, or the JSON of a table in the config, whose key `host` is a device's CPU.

    With `needs_device`, raise `Unavailable` unless this machine has the device.
    """
    config = json.loads(text) if text.startswith("{") else text
    kind = config.get("kind", "") if isinstance(config, dict) else config
    needs_local_device = needs_device and kind != "llvm"
    if needs_local_device and kind in tvm.target.Target.list_kinds():
        _require_device(kind)
    try:
        if needs_local_device and isinstance(config, str) and has_runtime(kind):
            target = tvm.target.Target.from_device(kind)
        else:
            target = tvm.target.Target(config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"TVM has no target {text} ({brief(error)}). Give a kind such as cuda, or a table in the config."
        ) from error
    if needs_device and not is_cpu(target):  # The kind of a tag is known only now.
        _require_device(target.kind.name)
    if tvm.get_global_func(f"target.build.{target.kind.name}", allow_missing=True) is None:
        raise Unavailable(f"this TVM cannot generate code for {target.kind.name}. Build TVM with it")
    if is_cpu(target) or target.host is not None:
        return target
    return target.with_host(tvm.target.Target("llvm"))


def is_cpu(target: tvm.target.Target) -> bool:
    return bool(target.kind.name == "llvm")


def has_runtime(kind: str) -> bool:
    """Return whether this TVM has the runtime for a kind of device."""
    return tvm.get_global_func(f"device_api.{kind}", allow_missing=True) is not None


def needs_launcher(target: tvm.target.Target) -> bool:
    """Return whether the kernels must run through pyopencl, because this TVM has no OpenCL runtime."""
    return target.kind.name == "opencl" and not has_runtime("opencl")


def _require_device(kind: str) -> None:
    if has_runtime(kind):
        if not tvm.device(kind).exist:
            raise Unavailable(f"no {kind} device was found. Check its driver")
    elif kind == "opencl":
        _require_pyopencl_device()
    else:
        raise Unavailable(
            f"this TVM has no {kind} runtime, or its driver is missing. "
            f"Install the driver, and a TVM that is built with {kind}"
        )


def _require_pyopencl_device() -> None:
    if importlib.util.find_spec("pyopencl") is None:
        raise Unavailable(
            "this TVM has no OpenCL runtime, and pyopencl is not installed. "
            'Run pip install ".[opencl]" in the convcheck checkout'
        )
    from .launcher import open_context

    try:
        open_context()
    except Exception as error:
        raise Unavailable(
            f"no OpenCL device was found ({brief(error)}). Install a driver, such as Debian's pocl-opencl-icd"
        ) from error
