"""`file.py:name`. Naming a Python file is consent to run it."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from convcheck.errors import UsageError, brief, listing
from convcheck.files import require_readable


def split_reference(text: str) -> tuple[Path, str] | None:
    match = re.fullmatch(r"(.+\.py):(\w+)", text)
    return (Path(match[1]), match[2]) if match else None


def load_object(path: Path, name: str) -> Any:
    require_readable(path, "the file")
    file = path.resolve()
    loaded = sys.modules.get(file.stem)
    if loaded is None or getattr(loaded, "__file__", None) != str(file):
        # Under its own name where that is free, so that its siblings and pickles can import it too.
        module_name = file.stem if loaded is None and file.stem.isidentifier() else f"_user_{abs(hash(file))}"
        spec = importlib.util.spec_from_file_location(module_name, file)
        assert spec is not None and spec.loader is not None
        loaded = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        try:
            call_user_code(lambda: spec.loader.exec_module(loaded), path)  # type: ignore[union-attr]
        except UsageError:
            del sys.modules[module_name]
            raise
    if not callable(getattr(loaded, name, None)):
        own = [key for key, value in vars(loaded).items() if getattr(value, "__module__", "") == loaded.__name__]
        raise UsageError(f"{path} defines no function or class '{name}'. It has: {listing(own) or 'none'}.")
    return getattr(loaded, name)


def call_user_code(function: Callable[[], Any], path: Path) -> Any:
    """An exception becomes a line that points into the user's file."""
    try:
        return function()
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
        place = f"{path}:{frames[-1].lineno}" if frames else str(path)
        raise UsageError(f"{place} raised {brief(error)}. Mend it and run again.") from error
