"""Loading generated source as a Python module."""

import linecache
import sys
import uuid
from pathlib import Path
from types import ModuleType


def run_source(path: Path, text: str | None = None) -> ModuleType:
    """Execute the file at `path`, or `text` in its place, as a new module.

    The file is not imported, because that would leave a __pycache__ beside it.
    """
    if text is None:
        text = path.read_text()
    module = ModuleType(f"convcheck_written_{uuid.uuid4().hex}")
    module.__file__ = str(path)
    # Tracebacks, TVMScript and AutoGraph read the source again, through these two tables.
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    sys.modules[module.__name__] = module
    exec(compile(text, path, "exec"), vars(module))
    return module
