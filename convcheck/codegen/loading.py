"""Running source that convcheck wrote, as a module of its own."""

import linecache
import sys
import uuid
from pathlib import Path
from types import ModuleType


def run_source(path: Path, text: str | None = None) -> ModuleType:
    """`text` is the file's contents, unless given. Importing the file would leave a __pycache__ beside it."""
    module = ModuleType(f"convcheck_written_{uuid.uuid4().hex}")
    module.__file__, text = str(path), path.read_text() if text is None else text
    # Tracebacks, TVMScript and AutoGraph read the source again, through these two tables.
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    sys.modules[module.__name__] = module
    exec(compile(text, path, "exec"), vars(module))
    return module
