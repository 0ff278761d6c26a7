"""Our int8 models against those of ONNX Runtime's quantizer, on the same data, and whether TensorRT-RTX builds them.

python benchmarks/int8_quality.py [MODEL ...]
"""

import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from quantized_ports.by_onnx_runtime import Reader, export
from sklearn import datasets
from studied import photographs, resnet
from transformers import AutoTokenizer

import convcheck
from convcheck import evaluators
from convcheck.commands.convert import write_conversion
from convcheck.graph import storage
from convcheck.graph.model import Graph
from convcheck.judge.measure import Differences
from convcheck.tensors import Array, Tensors

_CALIBRATING, _JUDGED = 32, 8
_WEIGHTED = {"op_types_to_quantize": ["Conv", "Gemm", "MatMul"], "per_channel": True}
_AS_FOR_TENSORRT = {
    "ActivationSymmetric": True,
    "QuantizeBias": False,
    "MatMulConstBOnly": True,
    "OpTypesToExcludeOutputQuantization": _WEIGHTED["op_types_to_quantize"],
}
_PEERS: dict[str, dict[str, Any]] = {
    "default": {},
    "per channel": {"per_channel": True},
    "for TensorRT": {**_WEIGHTED, "extra_options": _AS_FOR_TENSORRT},
    "for TensorRT, percentile": {
        **_WEIGHTED,
        "extra_options": _AS_FOR_TENSORRT,
        "calibrate_method": quantization.CalibrationMethod.Percentile,
    },
}


def _resnet(depth: int, folder: Path) -> tuple[Path, list[Tensors]]:
    images = photographs(_CALIBRATING + _JUDGED)
    return export(resnet(depth), images[0], folder / "float.onnx"), [{"x": image} for image in images]


def _minilm(_: Path) -> tuple[Path, list[Tensors]]:
    """The sentences are those with which scikit-learn describes its datasets."""
    loaders = (datasets.load_digits, datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer)
    text = " ".join(" ".join(load().DESCR for load in loaders).split())
    sentences = [one for one in re.split(r"(?<=\.) ", text) if 40 < len(one) < 200]
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    chosen = np.random.default_rng(0).permutation(sentences)[: _CALIBRATING + _JUDGED].tolist()
    encoded = (
        tokenizer(one, padding="max_length", max_length=48, truncation=True, return_tensors="np") for one in chosen
    )
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), [dict(one) for one in encoded]


MODELS: dict[str, Callable[[Path], tuple[Path, list[Tensors]]]] = {
    "ResNet-18": lambda folder: _resnet(18, folder),
    "ResNet-50": lambda folder: _resnet(50, folder),
    "MiniLM": _minilm,
}


def first_outputs(graph: Graph, samples: list[Tensors]) -> Array:
    """The graph runs unoptimized, where no integer kernel can saturate."""
    run = evaluators.build_plain(graph).run
    return np.stack([next(iter(run(inputs).values())) for inputs in samples])


def snr_db(graph: Graph, samples: list[Tensors], expected: Array) -> float:
    return Differences.of(first_outputs(graph, samples), expected).snr_db or 0.0


def _row(name: str, folder: Path) -> list[str]:
    source, samples = MODELS[name](folder)
    calibration, judged = samples[:_CALIBRATING], samples[_CALIBRATING:]
    expected = first_outputs(storage.load(source), judged)
    cells = []
    for settings in _PEERS.values():
        quantization.quantize_static(onnx.load(source), folder / "peer.onnx", Reader(calibration), **settings)
        cells.append(f"{snr_db(storage.load(folder / 'peer.onnx'), judged, expected):.1f}")
    write_conversion(source, "onnx:precision=int8", judged[:1], calibration=calibration, out=folder / "ours")
    cells.append(f"{snr_db(storage.load(folder / 'ours' / 'model.onnx'), judged, expected):.1f}")
    spec = "tensorrt:rtx:simulate:precision=int8"
    check = convcheck.compare(source, judged[:1], spec, calibration=calibration)[spec]
    built = sum(bool(region.built) for region in check.regions)
    share = 0.0 if check.partition is None else check.partition.flops
    return [name, *cells, f"{built} of {len(check.regions)}, with {share:.0%} of the FLOPs", check.status]


def main() -> None:
    print(f"| SNR in dB | {' | '.join(_PEERS)} | convcheck | engines built | simulated |\n|---|{'--:|' * 7}")
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(_row(name, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
