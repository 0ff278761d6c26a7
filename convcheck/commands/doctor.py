"""`doctor`: find out what can run on this machine, and say how to get the rest."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convcheck import registry
from convcheck.build.backends import make_backend
from convcheck.build.prepare import build
from convcheck.build.spec import parse_spec
from convcheck.defaults import TIMEOUT
from convcheck.errors import CheckStopped, Crashed
from convcheck.graph.finish import finish
from convcheck.graph.origin import Origin
from convcheck.sources.identify import frontends
from convcheck.workers import memory
from convcheck.workers.pool import WorkerPool
from convcheck.workers.worker import Timeout, Worker

_TINY_GRAPH = """<ir_version: 10, opset_import: ["": 18]>
probe (float[2, 2] x) => (float[2, 2] y) { product = MatMul(x, x)  y = Relu(product) }"""

# Each optional feature, with the distributions that it needs and the command that installs them.
_EXTRAS = {
    "TensorFlow's models": (("tf2onnx", "keras", "ai-edge-litert"), 'pip install ".[tensorflow]"'),
    "torchvision's models": (("torchvision",), 'pip install ".[torchvision]"'),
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
    """The kinds of model that each frontend reads."""
    backends: tuple[Finding, ...]
    extras: tuple[Finding, ...] = ()


def doctor(*, timeout: float = TIMEOUT) -> Diagnosis:
    """Let every installed backend build and run a tiny graph."""
    with WorkerPool(timeout) as pool:
        limit = Timeout(pool.start_timeout, "starting")
        groups = [group for name in registry.backend_names() for group in _specs_by_libraries(name)]
        futures = [pool.submit(_try_each, specs, pool.spawn(specs[0], _Trial), limit) for specs in groups]
        backends = tuple(finding for future in futures for finding in future.result())
    version = registry.versions(["convcheck"])["convcheck"]
    machine = (
        f"convcheck {version}, Python {platform.python_version()}, {platform.system()} {platform.machine()}, "
        f"{memory.total_bytes() / 2**30:.0f} GiB"
    )
    reads = tuple(frontend.reads for frontend in frontends())
    return Diagnosis(machine, reads, backends, tuple(map(_check_extra, _EXTRAS)))


class _Trial:
    """The object in a backend's worker."""

    def run(self, spec: str) -> None:
        backend = make_backend(parse_spec(spec))
        backend.require()
        if backend.source_form is not None:  # It takes no graph.
            return
        x = np.array([[1, -2], [3, 4]], np.float32)
        graph = finish(ir.from_onnx_text(_TINY_GRAPH), lambda _: Origin())
        outputs = build(backend, graph, {"x": x.shape}).run({"x": x})
        if not np.allclose(outputs["y"], np.maximum(x @ x, 0)):
            raise Crashed("it runs, but gets a small matrix product wrong. Install it again")


def _specs_by_libraries(name: str) -> list[list[str]]:
    """List a backend and its variants in groups. Variants on other libraries may not work in one process."""
    groups: dict[object, list[str]] = {}
    for spec in (name, *(f"{name}:{variant}" for variant in make_backend(parse_spec(name)).variant_options())):
        libraries = make_backend(parse_spec(spec).without("simulate")).library_names()
        groups.setdefault(libraries, []).append(spec)
    return list(groups.values())


def _try_each(specs: list[str], worker: Worker[_Trial], timeout: Timeout) -> list[Finding]:
    findings = []
    for spec in specs:
        try:
            worker.call(timeout, _Trial.run, spec)
        except CheckStopped as error:
            findings.append(Finding(spec, False, str(error)))
        else:
            versions = registry.versions(make_backend(parse_spec(spec)).library_names())
            findings.append(Finding(spec, True, _listed(versions)))
    return findings


def _check_extra(name: str) -> Finding:
    distributions, command = _EXTRAS[name]
    versions = registry.versions(distributions)
    if len(versions) < len(distributions):
        return Finding(name, False, f"Run {command} in the convcheck checkout")
    return Finding(name, True, _listed(versions))


def _listed(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{library} {version}" for library, version in versions.items())
