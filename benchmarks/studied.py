"""The models and samples of the verdict study, which other benchmarks and some tests use too."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn import datasets
from torch import nn

from convcheck.graph import storage
from convcheck.graph.finish import finish
from convcheck.graph.model import Graph
from convcheck.graph.origin import Origin
from convcheck.plugins import LoadOptions, Source
from convcheck.sources.identify import frontends
from convcheck.tensors import Array, Tensors

SAMPLES = 4
_TRAINING_ROWS = 1500


@dataclass(frozen=True)
class Subject:
    """A model, in any form that a frontend reads, with samples for it."""

    model: object
    samples: list[Tensors]

    def source(self) -> Source:
        frontend = next(frontend for frontend in frontends() if frontend.recognises(self.model))
        return frontend.load(self.model, LoadOptions())


def digits(held_out: bool) -> tuple[Array, Array]:
    """Load the images and labels of scikit-learn's copy of the UCI optical digits, by Alpaydin and Kaynak."""
    dataset = datasets.load_digits()
    rows = slice(_TRAINING_ROWS, None) if held_out else slice(_TRAINING_ROWS)
    return (dataset.images[rows, None] / 16).astype(np.float32), dataset.target[rows]


def train_on_digits(
    model: nn.Module, loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], to_labels: bool
) -> nn.Module:
    """Train on the digits, to predict the labels or else to reconstruct the images."""
    images, labels = map(torch.from_numpy, digits(held_out=False))
    targets = labels if to_labels else images
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        rows = torch.randint(len(images), (64,))
        optimizer.zero_grad()
        loss(model(images[rows]), targets[rows]).backward()
        optimizer.step()
    return model.eval()


def digits_classifier() -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(256, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 10))
    return train_on_digits(model, nn.functional.cross_entropy, to_labels=True)


def digits_autoencoder() -> nn.Module:
    torch.manual_seed(0)
    encoder = [nn.Conv2d(1, 8, 3, padding=1, padding_mode="reflect"), nn.GELU(), nn.AdaptiveAvgPool2d(4)]
    decoder = [nn.Upsample(size=6), nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU(), nn.Upsample(size=8)]
    head = [nn.Conv2d(8, 1, 3, padding=1, padding_mode="replicate"), nn.Sigmoid()]
    model = nn.Sequential(*encoder, *decoder, *head)
    return train_on_digits(model, nn.functional.mse_loss, to_labels=False)


def photographs(count: int, side: int = 224) -> list[Array]:
    """Make NCHW crops of the two photographs that scikit-learn ships, normalized as for ImageNet."""
    images = datasets.load_sample_images().images
    random = np.random.default_rng(0)
    corners = random.integers(0, np.array(images[0].shape[:2]) - side, (count, 2))
    crops = [images[n % 2][top : top + side, left : left + side] / 255 for n, (top, left) in enumerate(corners)]
    return [((crop - 0.45) / 0.225).transpose(2, 0, 1)[None].astype(np.float32, "C") for crop in crops]


def resnet(depth: int) -> nn.Module:
    """Load a ResNet with timm's ImageNet weights."""
    model: nn.Module = torchvision.models.get_model(f"resnet{depth}")
    model.load_state_dict(load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")))
    return model.eval()


def minilm(file: str = "model.onnx", length: int = 32) -> Subject:
    """Load an ONNX export of MiniLM, with random tokens and a different amount of padding in each sample."""
    token_ids = np.random.default_rng(0).integers(1000, 30000, (SAMPLES, 1, length))
    samples = []
    for n, ids in enumerate(token_ids):
        mask = (np.arange(length)[None] < length - 3 * n).astype(np.int64)
        samples.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    return Subject(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")), samples)


def _minilm_with_a_small_mask() -> Subject:
    """Load MiniLM with an attention mask of -10,000, as older BERT exports have.

    Its own mask is float32's lowest number, which no half precision can hold.
    """
    subject = minilm()
    model = onnx.load(str(subject.model))
    tensors = list(model.graph.initializer)
    for node in model.graph.node:
        tensors.extend(attribute.t for attribute in node.attribute if attribute.HasField("t"))
    for tensor in tensors:
        if not tensor.dims and onnx.numpy_helper.to_array(tensor) < -1e38:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(-1e4, np.float32), tensor.name))
    return Subject(model, subject.samples)


def in_int8(graph: Graph, samples: Sequence[Tensors]) -> Graph:
    """Put Q/DQ pairs around a graph's weighted layers, with ONNX Runtime's quantizer."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
        remaining = iter(samples)

        def get_next(self) -> Tensors | None:
            return next(self.remaining, None)

    weighted = [node.name for node in graph.graph if node.op_type in ("Conv", "Gemm", "MatMul")]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantization.quantize_static(storage.to_proto(graph), path, Samples(), nodes_to_quantize=weighted)
        return finish(ir.from_proto(onnx.load(path)), lambda _: Origin())


def _on_digits(make_model: Callable[[], nn.Module]) -> Subject:
    images, _ = digits(held_out=True)
    batches = np.split(images[: 8 * SAMPLES], SAMPLES)
    return Subject(make_model(), [{"input": batch} for batch in batches])


def _from_text(text: str, shape: tuple[int, ...], **weights: Array) -> Subject:
    """Parse a graph's outputs and body in ONNX's text format. Its one input, `x`, has the given shape."""
    header = f'<ir_version: 10, opset_import: ["": 20]> g (float{list(shape)} x)'
    model = onnx.parser.parse_model(f"{header} => {text}")
    for name, array in weights.items():
        tensor = ir.tensor(array.astype(np.float32) if array.dtype.kind == "f" else array, name=name)
        model.graph.initializer.append(ir.serde.serialize_tensor(tensor))
    random = np.random.default_rng(1)
    samples = [{"x": random.standard_normal(shape, np.float32) + np.float32(n / 4)} for n in range(SAMPLES)]
    return Subject(model, samples)


def _normal(*shape: int, scale: float = 1.0) -> Array:
    """Draw seeded weights whose product with an input has about `scale` times the input's magnitude."""
    return np.random.default_rng(shape).normal(0, scale / shape[0] ** 0.5, shape)


def _scaled_network(scale: float) -> Subject:
    text = "(float[8, 16] y) { a = MatMul(x, w1)  b = Relu(a)  y = MatMul(b, w2) }"
    return _from_text(text, (8, 64), w1=_normal(64, 128, scale=scale**0.5), w2=_normal(128, 16, scale=scale**0.5))


_ATTENTION = """(float[16, 32] y, float[16, 16] logits) {
    q = MatMul(x, wq)  k = Transpose(x)  s = MatMul(q, k)  logits = Add(s, mask)  p = Softmax(logits)
    y = MatMul(p, x) }"""
_CHOICES = """(int64[64] best, float[64, 4] scores, int64[64, 4] top, bool[64, 16] above) {
    s = MatMul(x, w)  best = ArgMax<axis = 1, keepdims = 0>(s)  scores, top = TopK(s, k)
    mean = ReduceMean(s, last)  above = Greater(s, mean) }"""

TRAINED: dict[str, Callable[[], Subject]] = {
    "ResNet-18": lambda: Subject(resnet(18), [{"x": x} for x in photographs(SAMPLES)]),
    "MiniLM": _minilm_with_a_small_mask,
    "digits classifier": functools.partial(_on_digits, digits_classifier),
    "digits autoencoder": functools.partial(_on_digits, digits_autoencoder),
}
"""The trained float32 models. Every part of the study uses them."""
EDGE_CASES: dict[str, Callable[[], Subject]] = {
    "outputs near 1e8": functools.partial(_scaled_network, 1e8),
    "outputs near 1e-12": functools.partial(_scaled_network, 1e-12),
    "pool of 512x512": lambda: _from_text("(float[1, 4, 1, 1] y) { y = GlobalAveragePool(x) }", (1, 4, 512, 512)),
    "softmax of 50,000": lambda: _from_text(
        "(float[2, 50000] y) { s = MatMul(x, w)  y = Softmax(s) }", (2, 32), w=_normal(32, 50000, scale=3)
    ),
    "-inf mask": lambda: _from_text(
        _ATTENTION, (16, 32), wq=_normal(32, 32, scale=0.2), mask=np.triu(np.full((16, 16), -np.inf), 1)
    ),
    "ties": lambda: _from_text(
        _CHOICES,
        (64, 256),
        w=np.repeat(_normal(256, 8), 2, axis=1) * (1 + 1e-6 * _normal(256, 16, scale=16)),
        k=np.array([4]),
        last=np.array([-1]),
    ),
    "quantized MiniLM": functools.partial(minilm, "model_quantized.onnx"),
}
"""Models on which a fixed tolerance tends to misjudge. They only count towards the false alarms."""
