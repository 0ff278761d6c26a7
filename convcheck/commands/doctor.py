"""`doctor`: what can run on this machine, and how to get the rest."""

import platform
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convcheck import registry
from convcheck.build.backends import make_backend
from convcheck.build.offload import Offload
from convcheck.build.prepare import build
from convcheck.build.spec import parse_spec
from convcheck.defaults import TIMEOUT
from convcheck.errors import CheckStopped, Crashed
from convcheck.graph.finish import finish
from convcheck.graph.origin import Origin
from convcheck.workers import memory
from convcheck.workers.pool import WorkerPool
from convcheck.workers.worker import Worker

_PROBE = """<ir_version: 10, opset_import: ["": 18]>
probe (float[2, 2] x) => (float[2, 2] y) { product = MatMul(x, x)  y = Relu(product) }"""


_EXTRAS = {
    "TensorFlow's models": (("tf2onnx", "keras", "ai-edge-litert"), 'pip install ".[tensorflow]"'),
    "remote boards": (("apache-tvm",), "pip install ."),
    "--cluster": (("ray",), 'pip install ".[cluster]"'),
    "tune": (("xgboost-cpu",), 'pip install ".[tune]"'),
}


@dataclass(frozen=True)
class Finding:
    name: str
    available: bool
    detail: str
    """Its libraries' versions, or why it cannot run and what to do."""


@dataclass(frozen=True)
class Diagnosis:
    machine: str
    frontends: tuple[str, ...]
    """What each of them reads."""
    backends: tuple[Finding, ...]
    extras: tuple[Finding, ...] = ()


def doctor(*, timeout: float = TIMEOUT) -> Diagnosis:
    """Let every installed backend build and run a tiny graph."""
    families = {name: [name, *(f"{name}:{option}" for option in _variants(name))] for name in registry.backend_names()}
    with WorkerPool(timeout) as pool:
        findings = [pool.submit(_examine, specs, pool.spawn(name), timeout) for name, specs in families.items()]
        backends = tuple(finding for family in findings for finding in family.result())
    version = registry.versions(["convcheck"])["convcheck"]
    machine = (
        f"convcheck {version}, Python {platform.python_version()}, {platform.system()} {platform.machine()}, "
        f"{memory.total_bytes() / 2**30:.0f} GiB"
    )
    return Diagnosis(
        machine, tuple(frontend.reads for frontend in registry.frontends()), backends, tuple(map(_extra, _EXTRAS))
    )


def _variants(name: str) -> tuple[str, ...]:
    backend = make_backend(parse_spec(name))
    return ("simulate",) if isinstance(backend, Offload) else backend.variants


def _extra(name: str) -> Finding:
    distributions, remedy = _EXTRAS[name]
    versions = registry.versions(distributions)
    if len(versions) < len(distributions):
        return Finding(name, False, f"Run {remedy} in the convcheck checkout")
    return Finding(name, True, ", ".join(f"{library} {version}" for library, version in versions.items()))


def _examine(specs: list[str], worker: Worker, timeout: float) -> list[Finding]:
    return [_finding(spec, worker, timeout) for spec in specs]


def _finding(name: str, worker: Worker, timeout: float) -> Finding:
    try:
        worker.hold(_try_out, name, limit=timeout)
    except CheckStopped as error:
        return Finding(name, False, str(error))
    versions = registry.versions(make_backend(parse_spec(name)).library_names())
    return Finding(name, True, ", ".join(f"{library} {version}" for library, version in versions.items()))


def _try_out(name: str) -> None:
    """In a worker."""
    backend = make_backend(parse_spec(name))
    backend.require()
    x = np.array([[1, -2], [3, 4]], np.float32)
    runner = build(backend, finish(ir.from_onnx_text(_PROBE), lambda _: Origin()), {"x": x.shape}).run
    if not np.allclose(runner({"x": x})["y"], np.maximum(x @ x, 0)):
        raise Crashed("it runs, but gets a small matrix product wrong. Install it again")
