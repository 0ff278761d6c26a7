"""Reading and writing the user's files and folders, with a `UsageError` for whatever can go wrong."""

import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import pydantic
from bs4.dammit import UnicodeDammit

from convcheck.errors import UsageError, suggestion

LARGEST_EXPANSION = 1 << 31
"""The size in bytes that any archive may expand to. Beyond it, the compression ratio is limited."""
_MAX_COMPRESSION_RATIO = 200
_Model = TypeVar("_Model", bound=pydantic.BaseModel)


def require_readable(path: Path, what: str) -> None:
    """Refuse a missing, unreadable or empty file, or a zip bomb. `what` names the file in errors, as in `model`."""
    try:
        if not path.exists():
            siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            remedy = suggestion(path.name, siblings) or " Check the path."
            raise UsageError(f"{what} {path} does not exist.{remedy}")
        if path.is_file() and not first_bytes(path, 1):
            raise UsageError(f"{what} {path} is empty. Save or download it again.")
        require_modest_archive(path)
    except OSError as error:
        raise UsageError(f"cannot read {what} {path}: {error.strerror}. Check the path.") from error


def require_modest_archive(path: Path) -> None:
    """Refuse a zip bomb. Weights and data hardly compress, so a zip file that expands that far is broken or hostile."""
    if not path.is_file() or first_bytes(path, 2) != b"PK":
        return
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        return  # The reader of the file's format reports this.
    if size > max(LARGEST_EXPANSION, _MAX_COMPRESSION_RATIO * path.stat().st_size):
        raise UsageError(
            f"{path} expands to {size / 1e9:,.1f} GB, over the limit of {_MAX_COMPRESSION_RATIO} times its size. "
            "If the file is valid, save it without compression."
        )


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def read_text(path: Path, what: str) -> str:
    """Read a text file in any encoding that editors and spreadsheets write, and normalize its line endings."""
    if path.is_dir():
        raise UsageError(f"{what} {path} is a folder. Give a file.")
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise UsageError(f"{what} {path} is not text in a known encoding. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def read_model(path: Path, model: type[_Model]) -> _Model:
    """Read a JSON file, and validate it against a pydantic model."""
    try:
        return model.model_validate_json(read_text(path, "data"))
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        detail = first_error["msg"]
        if first_error["loc"]:
            field = ".".join(map(str, first_error["loc"]))
            detail = f"'{field}': {detail}"
        raise UsageError(f"{path} is damaged or of another kind ({detail}). Save it again.") from error


def inside(folder: Path, name: str) -> Path:
    """Return `folder / name` for a name that was read from a file. Refuse a name that leads out of the folder."""
    if "\0" in name or not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise UsageError(f"{folder} names the file {name!r}, which is outside it. Keep the data inside the folder.")
    return folder / name


def empty_folder(path: Path) -> None:
    shutil.rmtree(path)
    path.mkdir()


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {path}: {error.strerror}. Pass another --out.") from error
    return path


def save_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Write each file atomically, in the given order. The keys are paths relative to `folder`."""
    try:
        for name, contents in files.items():
            path = folder / name
            make_folder(path.parent)
            write_whole(path, contents)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}. Pass another --out.") from error


def write_whole(path: Path, contents: str | bytes) -> None:
    """Write a file atomically: a reader finds the old contents or the new ones, never a part."""
    data = contents.encode(errors="backslashreplace") if isinstance(contents, str) else contents
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
