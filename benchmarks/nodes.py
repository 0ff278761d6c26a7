"""Time and memory of a comparison against the number of nodes.

python benchmarks/nodes.py

Each node's cost is the growth over a graph of one block, which takes out what starting the frameworks costs.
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
    """Residual blocks of five nodes, each with weights of its own."""
    blocks, random = range(count // 5), np.random.default_rng(0)
    text = "".join(
        f"a{n} = MatMul(x{n}, w{n})  b{n} = Add(a{n}, c{n})  t{n} = Tanh(b{n})  "
        f"s{n} = Mul(t{n}, gain)  x{n + 1} = Add(x{n}, s{n})\n"
        for n in blocks
    )
    ends = f"(float[4, {_WIDTH}] x0) => (float[4, {_WIDTH}] x{len(blocks)})"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> chain {ends} {{ {text} }}')
    weights = {"gain": np.array(0.02)} | {
        f"{name}{n}": random.normal(0, 0.2, shape)
        for n in blocks
        for name, shape in (("w", (_WIDTH,) * 2), ("c", (_WIDTH,)))
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()
    )
    return model


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for count in _COUNTS:
            onnx.save(chain(count), path := Path(folder, "chain.onnx"))
            start = time.perf_counter()
            run = measure("compare", path, "--backends", "relax,torch,tensorrt:simulate", "--no-cache", "--out", folder)
            assert run.status == 0
            rows.append((count, time.perf_counter() - start, run.peak))
    (_, start_up, base), first = rows[0], rows[1]
    print("| Nodes | Time for a node | Memory for a node |\n|--:|--:|--:|")
    for count, seconds, peak in rows[1:]:
        each = (seconds - start_up) / count / ((first[1] - start_up) / first[0])
        memory = (peak - base) / count / ((first[2] - base) / first[0])
        print(f"| {count:,} | {each:.2f} | {memory:.2f} |")


if __name__ == "__main__":
    main()
