"""Loading and calling `file.py:name`. Naming a Python file is consent to run it."""

import contextlib
import importlib.util
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from convcheck.cache import digest_of_files
from convcheck.errors import UsageError, brief, listing
from convcheck.files import require_readable


def split_reference(text: str) -> tuple[Path, str] | None:
    """Split `file.py:name` into its path and name. Return None for any other text."""
    match = re.fullmatch(r"(.+\.py):(\w+)", text)
    return (Path(match[1]), match[2]) if match else None


def file_of(text: str) -> Path:
    """Get the path in a text that is either a path or `file.py:name`."""
    reference = split_reference(text)
    return reference[0] if reference else Path(text)


def load_object(path: Path, name: str) -> Any:
    """Import a user's file, and return the function or class `name` from it."""
    require_readable(path, "the file")
    module = _import_file(path)
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise UsageError(f"{path} defines no function or class '{name}'. It has: {listing(defined) or 'none'}.")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    file = path.resolve()
    existing = sys.modules.get(file.stem)
    if existing is not None and getattr(existing, "__file__", None) == str(file):
        return existing
    # Under its own name, the files beside it and pickles can import it too.
    is_name_free = existing is None and file.stem.isidentifier()
    name = file.stem if is_name_free else f"_user_{abs(hash(file))}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    loader = spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        call_user_code(lambda: loader.exec_module(module), path)
    except UsageError:
        del sys.modules[name]
        raise
    return module


@contextlib.contextmanager
def noting_reads() -> Iterator[set[Path]]:
    """Yield the files that Python opens for reading during the block. Its hook stays, so it is for a worker."""
    files: set[Path] = set()
    is_active = True

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if is_active and event == "open" and isinstance(arguments[0], str | Path) and arguments[1] in ("r", "rb"):
            files.add(Path(arguments[0]).absolute())

    sys.addaudithook(note)
    try:
        yield files
    finally:
        is_active = False


def digest_of_user_code(data_files: Iterable[Path] = ()) -> str:
    """Hash the Python files that this process has imported, and `data_files`, apart from those of its installation."""
    files = {file for file in data_files if file.suffix not in (".py", ".pyc")}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # A lazy module would import on `getattr`.
        if isinstance(file, str) and name.partition(".")[0] != "convcheck":
            files.add(Path(file))
    installed = [*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *site.getsitepackages(), site.USER_SITE]
    skipped = (*filter(None, installed), "/proc/", "/sys/", "/dev/")
    return digest_of_files(sorted(file for file in files if not str(file).startswith(skipped) and file.is_file()))


def call_user_code(function: Callable[[], Any], path: Path) -> Any:
    """Call `function`, and turn an exception into a `UsageError` that names the line in the user's file."""
    try:
        return function()
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
        place = f"{path}:{frames[-1].lineno}" if frames else str(path)
        raise UsageError(f"{place} raised {brief(error)}. Fix it and run again.") from error
