"""Time and memory of a comparison against the number of nodes.

python benchmarks/nodes.py

The cost of a graph of one block is subtracted from the others, to leave out the start-up of the frameworks.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from footprint import measure

_COUNTS = (5, 500, 1500, 5000)
_WIDTH = 32


def chain(count: int) -> onnx.ModelProto:
    """Make a model of `count` nodes: residual blocks of five nodes, each block with its own weights."""
    block_count = count // 5
    random = np.random.default_rng(0)
    body = ""
    weights = {"gain": np.array(0.02)}
    for n in range(block_count):
        body += (
            f"a{n} = MatMul(x{n}, w{n})  b{n} = Add(a{n}, c{n})  t{n} = Tanh(b{n})  "
            f"s{n} = Mul(t{n}, gain)  x{n + 1} = Add(x{n}, s{n})\n"
        )
        weights[f"w{n}"] = random.normal(0, 0.2, (_WIDTH, _WIDTH))
        weights[f"c{n}"] = random.normal(0, 0.2, (_WIDTH,))
    signature = f"(float[4, {_WIDTH}] x0) => (float[4, {_WIDTH}] x{block_count})"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> chain {signature} {{ {body} }}')
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    return model


def _cost(count: int, folder: str) -> tuple[float, int]:
    """Compare a chain of `count` nodes. Return the seconds that it took and its peak memory."""
    path = Path(folder, "chain.onnx")
    onnx.save(chain(count), path)
    start = time.perf_counter()
    run = measure("compare", path, "--backends", "relax,torch,tensorrt:simulate", "--no-cache", "--out", folder)
    assert run.status == 0
    return time.perf_counter() - start, run.peak


def main() -> None:
    seconds_per_node = {}
    bytes_per_node = {}
    with tempfile.TemporaryDirectory() as folder:
        start_up_seconds, start_up_bytes = _cost(_COUNTS[0], folder)
        for count in _COUNTS[1:]:
            seconds, peak = _cost(count, folder)
            seconds_per_node[count] = (seconds - start_up_seconds) / count
            bytes_per_node[count] = (peak - start_up_bytes) / count
    smallest = _COUNTS[1]
    print("| Nodes | Time for a node | Memory for a node |\n|--:|--:|--:|")
    for count in _COUNTS[1:]:
        time_ratio = seconds_per_node[count] / seconds_per_node[smallest]
        memory_ratio = bytes_per_node[count] / bytes_per_node[smallest]
        print(f"| {count:,} | {time_ratio:.2f} | {memory_ratio:.2f} |")


if __name__ == "__main__":
    main()
