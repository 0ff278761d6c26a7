"""Detecting which of torch's formats a file is in, from its content and without importing torch."""

import zipfile
from pathlib import Path
from typing import Literal

from convcheck.files import first_bytes

Format = Literal["program", "compiled package", "torchscript", "pickle", "legacy pickle", "safetensors", "damaged zip"]

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def detect_format(path: Path) -> Format | None:
    head = first_bytes(path, 512)
    if head.startswith(b"PK\x03\x04"):
        return _archive_format(path, head)
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        return "legacy pickle"
    # A safetensors file starts with the length of its JSON header, followed by that header.
    header_length = int.from_bytes(head[:8], "little")
    if head[8:10] == b'{"' and header_length < 2**32:
        return "safetensors"
    return None


def _archive_format(path: Path, head: bytes) -> Format | None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        # The first header holds the first member's name, so even a truncated archive shows that torch wrote it.
        return "damaged zip" if b"/data" in head or b"/archive_format" in head else None
    if any(member.startswith("data/aotinductor/") for member in members):
        return "compiled package"
    if "archive_format" in members:
        return "program"
    if "constants.pkl" in members or any(member.startswith("code/") for member in members):
        return "torchscript"
    return "pickle" if "data.pkl" in members else None
