"""Checked access to the user's files and folders."""

import os
import uuid
from pathlib import Path

from convcheck.errors import UsageError, suggestion


def require_readable(path: Path, what: str) -> None:
    """Refuse a missing, unreadable or empty file. `what` is its part in the run, such as `model`."""
    try:
        if not path.exists():
            siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            remedy = suggestion(path.name, siblings) or " Check the path."
            raise UsageError(f"{what} {path} does not exist.{remedy}")
        if path.is_file() and not first_bytes(path, 1):
            raise UsageError(f"{what} {path} is empty. Save or download it again.")
    except OSError as error:
        raise UsageError(f"cannot read {what} {path}: {error.strerror}. Check the path.") from error


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {path}: {error.strerror}. Pass another --out.") from error
    return path


def write_whole(path: Path, text: str) -> None:
    """Write `text` so that a reader finds the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
