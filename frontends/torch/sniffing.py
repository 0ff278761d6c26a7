"""Telling torch's file formats apart by content, without torch."""

import zipfile
from pathlib import Path
from typing import Literal

from convcheck.files import first_bytes

Format = Literal["program", "torchscript", "pickle", "legacy pickle", "safetensors", "damaged zip"]

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def sniff(path: Path) -> Format | None:
    head = first_bytes(path, 512)
    if head.startswith(b"PK\x03\x04"):
        try:
            with zipfile.ZipFile(path) as archive:
                members = {name.partition("/")[2] for name in archive.namelist()}
        except zipfile.BadZipFile:
            # The first member's name is in the first header, so even a truncated archive shows whose it is.
            return "damaged zip" if b"/data" in head or b"/archive_format" in head else None
        if "archive_format" in members:
            return "program"
        if "constants.pkl" in members or any(member.startswith("code/") for member in members):
            return "torchscript"
        return "pickle" if "data.pkl" in members else None
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        return "legacy pickle"
    if head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < 1 << 32:
        return "safetensors"
    return None
