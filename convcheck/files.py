"""Checked access to the user's files and folders."""

import codecs
import contextlib
import os
import re
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import pydantic

from convcheck.errors import UsageError, suggestion

LARGEST_EXPANSION = 1 << 31
"""Bytes that any archive may expand to."""
_LARGEST_RATIO = 200
_M = TypeVar("_M", bound=pydantic.BaseModel)


def require_readable(path: Path, what: str) -> None:
    """Refuse a missing, unreadable or empty file. `what` is its part in the run, such as `model`."""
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
    """Weights and data hardly shrink, so a zip file that expands so far is broken or hostile."""
    if path.is_file() and first_bytes(path, 2) == b"PK":
        with (
            contextlib.suppress(zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError),
            zipfile.ZipFile(path) as archive,
        ):
            size = sum(member.file_size for member in archive.infolist())
            if size > max(LARGEST_EXPANSION, _LARGEST_RATIO * path.stat().st_size):
                raise UsageError(
                    f"{path} expands to {size / 1e9:,.1f} GB, over {_LARGEST_RATIO} times its size, "
                    "which is the limit. If it is sound, save it without compression."
                )


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def read_text(path: Path, what: str) -> str:
    """A text file in the encodings and line ends that editors and spreadsheets write."""
    if path.is_dir():
        raise UsageError(f"{what} {path} is a folder. Give a file.")
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if is_wide else ("utf-8-sig", "cp1252"):
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):
                return re.sub(r"\r\n?", "\n", text)
    raise UsageError(f"{what} {path} is not text in a known encoding. Save it as UTF-8.")


def read_model(path: Path, model: type[_M]) -> _M:
    """A JSON file of a known structure."""
    try:
        return model.model_validate_json(read_text(path, "data"))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = f"'{'.'.join(map(str, fault['loc']))}': " * bool(fault["loc"])
        raise UsageError(f"{path} is damaged or of another kind ({place}{fault['msg']}). Save it again.") from error


def inside(folder: Path, name: str) -> Path:
    """A path that a file in `folder` names, which must not lead out of it."""
    if "\0" in name or not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise UsageError(f"{folder} names the file {name!r}, which is outside it. Keep the data inside the folder.")
    return folder / name


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {path}: {error.strerror}. Pass another --out.") from error
    return path


def save_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """In their order, under their paths in `folder`."""
    try:
        for name, contents in files.items():
            write_whole(make_folder((folder / name).parent) / Path(name).name, contents)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}. Pass another --out.") from error


def write_whole(path: Path, contents: str | bytes) -> None:
    """Write so that a reader finds the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(contents.encode(errors="backslashreplace") if isinstance(contents, str) else contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
