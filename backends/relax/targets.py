"""Which TVM target the options name, and whether this machine can run it."""

import importlib.util
import json

import tvm

from convcheck.errors import Unavailable, UsageError, brief


def this_cpu() -> tvm.target.Target:
    return tvm.target.Target({"kind": "llvm", "mcpu": str(tvm.target.codegen.llvm_get_system_cpu())})


def parse_target(text: str, needs_device: bool) -> tvm.target.Target:
    """A kind, a tag, or the JSON of a table in the config. Its key `host` is the CPU beside a device."""
    given = json.loads(text) if text.startswith("{") else text
    kind = given.get("kind", "") if isinstance(given, dict) else given
    if needs_device and kind in tvm.target.Target.list_kinds() and kind != "llvm":
        _require_device(kind)
    try:
        target = (
            tvm.target.Target.from_device(kind)
            if needs_device and given == kind != "llvm" and has_runtime(kind)
            else tvm.target.Target(given)
        )
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"TVM has no target {text} ({brief(error)}). Give a kind such as cuda, or a table in the config."
        ) from error
    if needs_device and target.kind.name != "llvm":
        _require_device(target.kind.name)
    if tvm.get_global_func(f"target.build.{target.kind.name}", allow_missing=True) is None:
        raise Unavailable(f"this TVM cannot generate code for {target.kind.name}. Build TVM with it")
    return target if is_cpu(target) or target.host is not None else target.with_host(tvm.target.Target("llvm"))


def is_cpu(target: tvm.target.Target) -> bool:
    return bool(target.kind.name == "llvm")


def has_runtime(kind: str) -> bool:
    return tvm.get_global_func(f"device_api.{kind}", allow_missing=True) is not None


def needs_launcher(target: tvm.target.Target) -> bool:
    return target.kind.name == "opencl" and not has_runtime("opencl")


def _require_device(kind: str) -> None:
    if kind == "opencl" and not has_runtime(kind):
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
    elif not has_runtime(kind):
        raise Unavailable(
            f"this TVM has no {kind} runtime, or its driver is missing. "
            f"Install the driver, and a TVM that is built with {kind}"
        )
    elif not tvm.device(kind).exist:
        raise Unavailable(f"no {kind} device was found. Check its driver")
