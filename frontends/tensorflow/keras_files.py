"""Loading .keras and .h5 files, with the Keras that can read each."""

import contextlib
import importlib
import importlib.util
import json
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import h5py

from convcheck.errors import UsageError, brief

from .vetting import vet_keras

_ONLY_WEIGHTS = "{path} holds no model, only weights or other data. Save the whole model with model.save(path)."


def load_keras(path: Path, is_h5: bool, trust_code: bool) -> Any:
    try:
        version, text = _read_h5(path) if is_h5 else _read_archive(path)
        config = json.loads(text)
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is cut short or damaged ({brief(error)}). Save or download it again.") from error
    has_legacy = importlib.util.find_spec("tf_keras") is not None
    keras = importlib.import_module("tf_keras" if version.startswith("2") and has_legacy else "keras")
    if not trust_code:
        vet_keras(path, config, _own_classes(keras))
    options = {
        "compile": False,
        "safe_mode": not trust_code,
        "custom_objects": _custom(text, path) if trust_code else {},
    }
    try:
        with _named_for_keras(path, ".h5" if is_h5 else ".keras") as link:
            return keras.models.load_model(str(link), **options)
    except Exception as error:
        raise UsageError(
            f"Keras cannot load {path} ({brief(error)}). If it has layers of your own, give it as file.py:function, "
            "where the function defines them and loads the file."
        ) from error


def _read_h5(path: Path) -> tuple[str, str]:
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise UsageError(_ONLY_WEIGHTS.format(path=path))
        texts = (file.attrs.get(name, "2") for name in ("keras_version", "model_config"))
        version, config = (text.decode() if isinstance(text, bytes) else str(text) for text in texts)
    return version, config


def _read_archive(path: Path) -> tuple[str, str]:
    root = path if path.is_dir() else zipfile.Path(path)
    return json.loads((root / "metadata.json").read_text())["keras_version"], (root / "config.json").read_text()


def _own_classes(keras: ModuleType) -> set[str]:
    homes = (keras, keras.layers, keras.initializers, keras.regularizers, keras.constraints, keras.mixed_precision)
    unlisted = {"Functional", "Policy", "FloatDTypePolicy", "TensorShape", "TypeSpec"}
    return unlisted | {name for home in homes for name, value in vars(home).items() if isinstance(value, type)}


def _custom(config: str, path: Path) -> dict[str, Any]:
    """What the modules that the file names define, where they lie beside it or in the current folder."""
    sys.path += [str(path.parent.absolute()), str(Path.cwd())]
    found: dict[str, Any] = {}
    for name in set(re.findall(r'"module": "([\w.]+)"', config)) - {"__main__", "builtins"}:
        if not name.startswith(("keras", "tf_keras")):
            with contextlib.suppress(ImportError):
                module = importlib.import_module(name)
                found |= {key: value for key, value in vars(module).items() if getattr(value, "__module__", "") == name}
    return found


@contextlib.contextmanager
def _named_for_keras(path: Path, suffix: str) -> Iterator[Path]:
    """Keras goes by the suffix."""
    if path.suffix == suffix or path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder, f"model{suffix}")).symlink_to(path.resolve())
        yield link
