"""Real architectures through every backend, with weights that make the check mean something.

python benchmarks/zoo.py [--match REGEX] [--verbose]

Those without public weights here are seeded, with BatchNorm statistics from one batch.
"""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from studied import minilm, photographs, resnet

import convcheck

_SAMPLES = 2
_USUAL = "relax,torch,tensorrt:simulate"
_COLUMNS = ("graph", "relax", "torch", "tensorrt:simulate", "tensorflow", "onnxruntime")
_Case = tuple[Any, Any]


def _on_photographs(model: Any, side: int = 224) -> _Case:
    return model, photographs(_SAMPLES, side)


def _hub(kind: str, name: str) -> Any:
    import transformers

    return getattr(transformers, kind).from_pretrained(name)


def _sentences(name: str, kind: str = "AutoModel") -> _Case:
    tokens = _hub("AutoTokenizer", name)(
        ["A port is the same model, or it is not.", "Two cats sat on one mat, or so they say."]
    )
    length = min(map(len, tokens["input_ids"]))
    return _hub(kind, name), [
        {key: np.array([rows[n][:length]]) for key, rows in tokens.items()} for n in range(_SAMPLES)
    ]


def _minilm_file(file: str) -> _Case:
    subject = minilm(file)
    return subject.model, subject.samples[:_SAMPLES]


def _lstm() -> _Case:
    torch.manual_seed(0)
    return torch.nn.LSTM(32, 64, num_layers=2, bidirectional=True, batch_first=True), list(
        torch.randn(_SAMPLES, 2, 12, 32)
    )


def _keras(kind: str) -> _Case:
    import keras

    keras.utils.set_random_seed(0)
    if kind == "MobileNetV2":
        model, images = (
            keras.applications.MobileNetV2(weights=None),
            np.concatenate(photographs(4)).transpose(0, 2, 3, 1),
        )
        for layer in model.layers:
            layer.momentum = 0.0
        model(images, training=True)
        return model, list(images[:_SAMPLES, None])
    tokens = keras.Input((12,), dtype="int32")
    x = keras.layers.Embedding(100, 32, embeddings_initializer="he_normal")(tokens)
    if kind == "attention":
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(4, 8)(x, x))
        x = keras.layers.GlobalAveragePooling1D()(keras.layers.Dense(32, activation="gelu")(x))
    else:
        x = getattr(keras.layers, kind)(24)(x)
    return keras.Model(tokens, keras.layers.Dense(5)(x)), None


_WITH_TENSORFLOW = f"{_USUAL},tensorflow"
ZOO: dict[str, tuple[Callable[[], _Case], str]] = {
    "ResNet-50": (lambda: _on_photographs(resnet(50)), _WITH_TENSORFLOW),
    **{
        title: (functools.partial(_on_photographs, f"torchvision:{name}"), _WITH_TENSORFLOW)
        for title, name in {
            "MobileNetV2": "mobilenet_v2",
            "EfficientNet-B0": "efficientnet_b0",
            "ConvNeXt-T": "convnext_tiny",
            "Swin-T": "swin_t",
            "LR-ASPP": "lraspp_mobilenet_v3_large",
        }.items()
    },
    "ViT-B/16": (
        lambda: _on_photographs(_hub("AutoModelForImageClassification", "google/vit-base-patch16-224")),
        _WITH_TENSORFLOW,
    ),
    "bidirectional LSTM": (_lstm, _USUAL),
    "MiniLM, torch": (lambda: _sentences("sentence-transformers/all-MiniLM-L6-v2"), _WITH_TENSORFLOW),
    "MiniLM, ONNX": (lambda: _minilm_file("model.onnx"), _WITH_TENSORFLOW),
    "MiniLM, quantized ONNX": (lambda: _minilm_file("model_quantized.onnx"), _USUAL),
    "DistilGPT-2": (lambda: _sentences("distilbert/distilgpt2", "AutoModelForCausalLM"), _USUAL),
    "Whisper-tiny's encoder": (lambda: (_hub("AutoModel", "openai/whisper-tiny").encoder, None), _WITH_TENSORFLOW),
    **{
        f"Keras {kind}": (functools.partial(_keras, kind), _USUAL if kind in ("LSTM", "GRU") else _WITH_TENSORFLOW)
        for kind in ("MobileNetV2", "LSTM", "GRU", "attention")
    },
    "SSDLite": (lambda: _on_photographs("torchvision:ssdlite320_mobilenet_v3_large", 320), "torch,onnxruntime"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only the models whose names match")
    parser.add_argument("--verbose", action="store_true", help="print each report that is no pass")
    arguments = parser.parse_args()
    print(f"| Model | {' | '.join(_COLUMNS)} |\n|---|{'--:|' * len(_COLUMNS)}")
    for name, (make, backends) in ZOO.items():
        if re.search(arguments.match, name):
            model, data = make()
            report = convcheck.compare(model, data, backends, samples=_SAMPLES, locate_time=60)
            cells = {c.name: f"{max(o.z or 0 for o in c.outputs):.2f}" if c.passed else c.status for c in report.checks}
            print(f"| {name} | {' | '.join(cells.get(column, '') for column in _COLUMNS)} |", flush=True)
            if arguments.verbose:
                print(
                    report if not report.passed else report.durations_s,
                    {o.rule for c in report.checks for o in c.outputs},
                    flush=True,
                )


if __name__ == "__main__":
    main()
