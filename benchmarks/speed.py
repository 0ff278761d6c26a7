"""The speed of Relax modules and of `compare`, each as a ratio to a rival in the same run and on the same threads.

python benchmarks/speed.py [latency] [cold] [warm] [polygraphy] [offload]
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from studied import minilm, photographs, resnet

import convcheck
from convcheck.build.backends import make_backend
from convcheck.build.offload import Offload
from convcheck.build.prepare import prepare
from convcheck.build.spec import parse_spec
from convcheck.graph import storage
from convcheck.graph.finish import finish
from convcheck.graph.origin import Origin
from convcheck.timing.latency import TimingOptions, timings

_SAMPLES = 1000
_PLAIN_SAMPLES = 50
"""The plain script runs only this many samples, and its time is scaled up."""
_PLAIN = """
import sys, time
start = time.perf_counter()
import numpy as np, torch, tvm
from tvm.relax.frontend.torch import from_exported_program
model = torch.load("resnet50.pt", weights_only=False)
rows = np.load("images.npy", mmap_mode="r")
module = from_exported_program(torch.export.export(model, (torch.tensor(rows[:1]),)))
main = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
count = int(sys.argv[1])
ready = time.perf_counter()
for n in range(count):
    x = np.array(rows[n : n + 1])
    with torch.no_grad():
        assert np.allclose(main(tvm.runtime.tensor(x))[0].numpy(), model(torch.from_numpy(x)), 1e-3, 1e-3)
print(ready - start + (time.perf_counter() - ready) * len(rows) / count)
"""
_POLYGRAPHY = """
import numpy as np, onnxruntime as ort
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.comparator import Comparator, CompareFunc
def runner(level):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.intra_op_num_threads = {threads}
    return OnnxrtRunner(lambda: ort.InferenceSession("resnet18.onnx", options))
levels = ort.GraphOptimizationLevel
rows = np.load("images.npy", mmap_mode="r")
class Rows:
    def __iter__(self):
        return ({{"x": np.array(rows[n : n + 1])}} for n in range(len(rows)))
results = Comparator.run([runner(levels.ORT_DISABLE_ALL), runner(levels.ORT_ENABLE_ALL)], data_loader=Rows())
assert Comparator.compare_accuracy(results, compare_func=CompareFunc.simple(atol=1e-3, rtol=1e-3))
"""


def _seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    return time.perf_counter() - start


def _compare(*arguments: object) -> float:
    return _seconds("-m", "convcheck", "compare", *arguments)


def _exported(model: torch.nn.Module, name: str) -> str:
    """Export a model with the exporter's optimizer on, since ONNX Runtime is fastest on that form."""
    torch.onnx.export(model, (torch.from_numpy(photographs(1)[0]),), name, input_names=["x"], verbose=False)
    return name


def _images() -> str:
    if not Path("images.npy").exists():
        np.save("images.npy", np.concatenate(photographs(_SAMPLES)))
    return "images.npy"


def _ratio(model: object, data: object, ours: str, theirs: str) -> float:
    rows = convcheck.bench(model, data, [ours, theirs], min_time=3, samples=1).rows
    assert [row.status for row in rows[1:]] == ["pass", "pass"], rows
    return rows[1].latency_ms["median"] / rows[2].latency_ms["median"]


def latency() -> None:
    import torchvision

    sentence = minilm(length=128)
    mobilenet = torchvision.models.mobilenet_v2().train()
    for layer in mobilenet.modules():
        layer.momentum = None
    mobilenet(torch.from_numpy(np.concatenate(photographs(4))))
    models = {
        "ResNet-50": (_exported(resnet(50), "resnet50.onnx"), None),
        "MobileNetV2": (_exported(mobilenet.eval(), "mobilenet.onnx"), None),
        "MiniLM, 128 tokens": (sentence.model, sentence.samples[0]),
    }
    ratios = {name: _ratio(*case, "relax", "onnxruntime") for name, case in models.items()}
    for name, ratio in (ratios | {"geometric mean": statistics.geometric_mean(ratios.values())}).items():
        print(f"relax's latency over ONNX Runtime's, {name}: {ratio:.2f}")


def cold() -> None:
    ours = _compare("resnet50.pt", "--data", _images(), "--backends", "relax", "--no-cache")
    plain = float(
        subprocess.run([sys.executable, "-c", _PLAIN, str(_PLAIN_SAMPLES)], check=True, capture_output=True).stdout
    )
    print(
        f"a plain script's time over a cold compare's, {_SAMPLES:,} samples: "
        f"{plain / ours:.1f} ({plain:.0f} s, {ours:.0f} s)"
    )


def warm() -> None:
    first, second = (_compare("resnet50.pt") for _ in range(2))
    print(f"a warm compare's time over a cold one's, 8 samples: {second / first:.2f} ({second:.1f} s, {first:.1f} s)")


def polygraphy() -> None:
    arguments = (_exported(resnet(18), "resnet18.onnx"), "--data", _images(), "--backends", "onnxruntime")
    ours = _compare(*arguments, "--atol", 1e-3, "--rtol", 1e-3, "--no-cache")
    theirs = _seconds("-c", _POLYGRAPHY.format(threads=len(os.sched_getaffinity(0))))
    print(f"compare's time over Polygraphy's, {_SAMPLES:,} samples: {ours / theirs:.2f} ({ours:.1f} s, {theirs:.1f} s)")


def offload() -> None:
    """Time a wholly offloaded model and OpenVINO alone, alternately in this process."""
    x = {"x": photographs(1)[0]}
    graph = storage.load(Path(_exported(resnet(18), "resnet18.onnx")))
    backend = make_backend(parse_spec("openvino:require-full"))
    assert isinstance(backend, Offload)
    prepared = prepare(backend, finish(graph, lambda _: Origin()), {"x": x["x"].shape}).whole()
    runs = (backend.build(prepared).run, backend.accelerator.build_region(prepared))
    rounds = [[timings(functools.partial(run, x), TimingOptions(2, 10, 0)) for run in runs] for _ in range(20)]
    ours, alone = (statistics.median(t for one in rounds for t in one[side]) for side in (0, 1))
    print(f"a wholly offloaded ResNet-18's latency over OpenVINO's alone: {ours / alone:.3f}")


PARTS: dict[str, Callable[[], None]] = {part.__name__: part for part in (latency, cold, warm, polygraphy, offload)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parts = parser.parse_args().parts
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["CONVCHECK_CACHE"] = str(Path(folder, "cache"))
        torch.save(resnet(50), "resnet50.pt")
        for name in parts:
            PARTS[name]()


if __name__ == "__main__":
    main()
