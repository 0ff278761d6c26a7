"""Loading .keras and .h5 files, with Keras 3 or with tf_keras, which reads the files of Keras 2."""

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

from .code_scan import scan_keras_config

_ONLY_WEIGHTS = "{path} holds no model, only weights or other data. Save the whole model with model.save(path)."


def load_keras(path: Path, is_h5: bool, trust_code: bool) -> Any:
    """Load a Keras model. Without `trust_code`, it may hold only Keras's own layers."""
    try:
        version, text = _read_h5(path) if is_h5 else _read_archive(path)
        config = json.loads(text)
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is cut short or damaged ({brief(error)}). Save or download it again.") from error
    has_keras_2 = importlib.util.find_spec("tf_keras") is not None
    keras = importlib.import_module("tf_keras" if version.startswith("2") and has_keras_2 else "keras")
    if not trust_code:
        scan_keras_config(path, config, _builtin_classes(keras))
    options = {
        "compile": False,
        "safe_mode": not trust_code,
        "custom_objects": _import_custom_objects(text, path) if trust_code else {},
    }
    try:
        with _with_suffix(path, ".h5" if is_h5 else ".keras") as link:
            return keras.models.load_model(str(link), **options)
    except Exception as error:
        raise UsageError(
            f"Keras cannot load {path} ({brief(error)}). If it has layers of your own, give it as file.py:function, "
            "where the function defines them and loads the file."
        ) from error


def _read_h5(path: Path) -> tuple[str, str]:
    """Read the Keras version and the JSON config from an .h5 file."""
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise UsageError(_ONLY_WEIGHTS.format(path=path))
        return _as_text(file.attrs.get("keras_version", "2")), _as_text(file.attrs["model_config"])


def _as_text(attribute: object) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def _read_archive(path: Path) -> tuple[str, str]:
    """Read the Keras version and the JSON config from a .keras archive, or from one that is saved as a folder."""
    root = path if path.is_dir() else zipfile.Path(path)
    metadata = json.loads((root / "metadata.json").read_text())
    return metadata["keras_version"], (root / "config.json").read_text()


def _builtin_classes(keras: ModuleType) -> set[str]:
    """Name Keras's own classes, including those that a config may hold but its public modules do not export."""
    modules = (keras, keras.layers, keras.initializers, keras.regularizers, keras.constraints, keras.mixed_precision)
    unlisted = {"Functional", "Policy", "FloatDTypePolicy", "TensorShape", "TypeSpec"}
    return unlisted | {name for module in modules for name, value in vars(module).items() if isinstance(value, type)}


def _import_custom_objects(config: str, path: Path) -> dict[str, Any]:
    """Import the modules that a config names, and collect what they define.

    The modules may be in the file's folder or the current one.
    """
    sys.path += [str(path.parent.absolute()), str(Path.cwd())]
    found: dict[str, Any] = {}
    for name in set(re.findall(r'"module": "([\w.]+)"', config)) - {"__main__", "builtins"}:
        if not name.startswith(("keras", "tf_keras")):
            with contextlib.suppress(ImportError):
                module = importlib.import_module(name)
                found |= {key: value for key, value in vars(module).items() if getattr(value, "__module__", "") == name}
    return found


@contextlib.contextmanager
def _with_suffix(path: Path, suffix: str) -> Iterator[Path]:
    """Give a path to the file that ends in `suffix`, since Keras chooses its reader by the suffix."""
    if path.suffix == suffix or path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"model{suffix}")
        link.symlink_to(path.resolve())
        yield link
