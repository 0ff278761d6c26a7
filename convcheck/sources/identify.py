"""Recognising a model before any framework is imported."""

import dataclasses
import os
from pathlib import Path

from convcheck import registry
from convcheck.errors import UsageError
from convcheck.files import first_bytes, require_readable
from convcheck.plugins import Frontend, LoadOptions
from convcheck.user_code import split_reference


@dataclasses.dataclass(frozen=True)
class Model:
    """A model as the user gave it, known to be of a kind that can be opened."""

    given: object
    label: str
    options: LoadOptions

    @property
    def is_live(self) -> bool:
        return not isinstance(self.given, Path | str)


def identify(given: object, options: LoadOptions) -> Model:
    """Refuse what no frontend will take, before any framework is imported."""
    if not isinstance(given, str | os.PathLike):
        if find_frontend(given) is None and not callable(given):
            raise UsageError(f"a {type(given).__name__} is not a model. Give a path, a live model or a callable.")
        return _without_weights(Model(given, getattr(given, "__name__", type(given).__name__), options))
    text = os.fspath(given)
    if reference := split_reference(text):
        require_readable(reference[0], "model")
        return Model(text, text, options)
    path = Path(text)
    if find_frontend(text) is not None:
        return Model(text, text, options)
    require_readable(path, "model")
    if find_frontend(path) is None:
        raise UsageError(_foreign(path))
    return _without_weights(Model(path, text, options))


def _without_weights(model: Model) -> Model:
    if model.options.weights is not None:
        raise UsageError(
            f"{model.label} has weights of its own. --weights goes with file.py:function or torchvision:NAME."
        )
    return model


def _foreign(path: Path) -> str:
    if path.suffix == ".py":
        return f"{path} needs the name of a function that returns the model. Write {path}:function."
    if path.is_file() and first_bytes(path, 30).startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the model. Run git lfs pull."
    kinds = "; ".join(frontend.reads for frontend in registry.frontends())
    what = "a folder that holds no model" if path.is_dir() else "not a model"
    return f"{path} is {what} that convcheck reads. Give one of: {kinds}; file.py:function."


def find_frontend(given: object) -> Frontend | None:
    return next((frontend for frontend in registry.frontends() if frontend.recognises(given)), None)
