"""Detecting which of TensorFlow's formats a file is in, from its content and without importing TensorFlow."""

import re
import zipfile
from pathlib import Path
from typing import Literal

from convcheck.files import first_bytes

Format = Literal["keras", "h5", "saved model", "graph", "text graph", "tflite"]

# A binary GraphDef starts with a node, which starts with its name and then its operator.
_FIRST_NODE = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n[\x80-\xff]?[\x00-\x7f][\w./-]+\x12[\x01-\x7f][A-Z_]")


def detect_format(path: Path) -> Format | None:
    if path.is_dir():
        if (path / "config.json").is_file() and (path / "model.weights.h5").is_file():
            return "keras"
        return "saved model" if (path / "saved_model.pb").is_file() else None
    head = first_bytes(path, 1024)
    if head.startswith(b"PK\x03\x04"):
        try:
            with zipfile.ZipFile(path) as archive:
                return "keras" if {"config.json", "metadata.json"} <= set(archive.namelist()) else None
        except zipfile.BadZipFile:
            return "keras" if b"metadata.json" in head else None
    if head.startswith(b"\x89HDF\r\n"):
        return "h5"
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"\x08\x01\x12") and path.name == "saved_model.pb":
        return "saved model"
    if re.match(rb"(\s*#.*\n)*\s*node\s*:?\s*\{", head):
        return "text graph"
    return "graph" if _FIRST_NODE.match(head) else None
