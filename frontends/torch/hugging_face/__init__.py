"""Hugging Face models, by their folder or as `hf:NAME`. Recognising one imports nothing."""

from pathlib import Path

PREFIX = "hf:"
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


def is_model_folder(path: Path) -> bool:
    return (path / "config.json").is_file() and any(any(path.glob(pattern)) for pattern in _WEIGHTS)
