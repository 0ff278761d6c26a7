"""Scanning a .pt2 or TorchScript archive for anything that would run as code when torch loads it.

`torch.export.load` unpickles without restriction, evaluates size expressions and guards, imports the modules
that a type names, writes names into generated Python, and loads compiled libraries. It has no safe mode, so
everything that takes one of those paths is checked here first.
"""

import ast
import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from convcheck.errors import UsageError, listing

_DATA_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.*|data/weights/weight_\d+|data/constants/tensor_\d+"
)
_CONFIG_MEMBER = re.compile(r"data/(weights|constants)/\w+_config\.json")
_PICKLE_MEMBER = re.compile(r"data/(sample_inputs|weights|constants)/\w+\.pt")
_ALLOWED_TARGET = re.compile(r"torch\.ops\.\w+\.\w+(\.\w+)?|(_operator|math)\.[a-z]\w*|torch\.(_?sym_\w+)")
_ALLOWED_NAME = re.compile(r"[\w.@:/ -]*")
_UNSAFE_OPERATOR = re.compile(
    r"\b(from_file|_?print|(torch|aten)\.save|_operator\.(call|attrgetter|methodcaller|itemgetter)"
    r"|ops\.(c10d|_c10d\w*|_dtensor|debugprims|inductor\w*|profiler|symm_mem))\b"
)
# torch never evaluates the text under these keys.
_FREE_TEXT_KEYS = frozenset({"metadata", "torch_version"})
_EXPRESSION_KEYS = frozenset({"expr_str", "guards_code"})
_ALLOWED_EXPRESSION_NODES = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Tuple),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load),
)
_ALLOWED_EXPRESSION_WORD = re.compile(
    r"[A-Z][A-Za-z0-9]*|[a-z]{1,3}\d+|OpaqueUnaryFn_[a-z0-9]+|oo|int_oo|true|false"
    r"|size|stride|storage_offset|math|floor|ceil|ceiling|trunc|max|min|abs|round|int|float"
)


def scan_program(path: Path) -> None:
    """Raise `UsageError` if loading this .pt2 archive would run code from it."""
    with zipfile.ZipFile(path) as archive:
        _refuse_if_any(path, [risk for member in archive.infolist() for risk in _member_risks(archive, member)])


def scan_torchscript(path: Path) -> None:
    """Raise `UsageError` if this TorchScript archive calls an unsafe operator.

    TorchScript runs in torch's interpreter, where only a few operators can touch anything but their tensors.
    """
    with zipfile.ZipFile(path) as archive:
        sources = [
            archive.read(member).decode(errors="replace")
            for member in archive.infolist()
            if member.filename.lower().endswith(".py")
        ]
    operators = (match[0] for source in sources for match in _UNSAFE_OPERATOR.finditer(source))
    _refuse_if_any(path, [f"the operator {name}" for name in operators if "print" not in name])


def _refuse_if_any(path: Path, risks: list[str]) -> None:
    if risks:
        raise UsageError(
            f"loading {path} would run code from it: {listing(dict.fromkeys(risks))}. "
            "If you trust the file, pass --trust-code."
        )


def _member_risks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[str]:
    """Describe each risk in one member of a .pt2 archive. A member of an unknown kind is a risk itself."""
    name = member.filename.partition("/")[2]
    if re.fullmatch(r"models/\w+\.json", name):
        yield from _json_risks(json.loads(archive.read(member)), "")
    elif _CONFIG_MEMBER.fullmatch(name):
        for weight, entry in json.loads(archive.read(member))["config"].items():
            yield from _json_risks(weight, "name")
            if not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
                yield f"the pickled object {weight!r}"
            elif entry["use_pickle"]:
                payload = f"{member.filename.rpartition('/')[0]}/{entry['path_name']}"
                yield from _pickle_risks(archive.read(payload), name)
    elif _PICKLE_MEMBER.fullmatch(name):
        yield from _pickle_risks(archive.read(member), name)
    elif not _DATA_MEMBER.fullmatch(name) and not member.is_dir():
        yield f"the member {name!r}"


def _pickle_risks(data: bytes, name: str) -> Iterator[str]:
    """Describe what torch's restricted loader refuses in a pickle, if anything."""
    if not data:
        return
    try:
        torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        yield f"{refused[1] if refused else 'a pickle'} in {name}"


def _json_risks(value: Any, key: str) -> Iterator[str]:
    """Describe each unsafe string in a JSON value, including its keys. `key` is the key that `value` is under."""
    if isinstance(value, dict):
        for item_key, item in value.items():
            if item_key not in _FREE_TEXT_KEYS:
                yield from _json_risks(item_key, "expr_str" if key == "range_constraints" else "name")
                yield from _json_risks(item, item_key)
    elif isinstance(value, list):
        for item in value:
            yield from _json_risks(item, key)
    elif isinstance(value, str) and not _is_harmless(value, key):
        yield f"the {key} {value[:60]!r}"


def _is_harmless(text: str, key: str) -> bool:
    """Check a string against the allowlist for its JSON key, which decides what torch does with the string."""
    if key == "target":
        return bool(_ALLOWED_TARGET.fullmatch(text)) and not _UNSAFE_OPERATOR.search(text)
    if key in _EXPRESSION_KEYS:
        return _is_arithmetic(text)
    if key in ("in_spec", "out_spec"):
        return not any(_json_risks(json.loads(text), "name"))
    if key == "context":  # An enum or a defaultdict here makes torch import the module that it names.
        decoded = json.dumps(_json_or_text(text))
        return not re.search("__enum__|default_factory", decoded) and not any(_json_risks(json.loads(decoded), "name"))
    if key in ("as_string", "as_strings"):  # torch may paste a string argument between quotes in generated Python.
        return not re.search(r"""['"\\\n\r]""", text)
    return bool(_ALLOWED_NAME.fullmatch(text))


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _is_arithmetic(text: str) -> bool:
    """Check that an expression is only arithmetic on sizes."""
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except SyntaxError:
        return False
    words = [n.id for n in nodes if isinstance(n, ast.Name)] + [n.attr for n in nodes if isinstance(n, ast.Attribute)]
    # SymPy evaluates a string that it is given as an argument.
    strings = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    return (
        all(isinstance(node, _ALLOWED_EXPRESSION_NODES) for node in nodes)
        and all(map(_ALLOWED_EXPRESSION_WORD.fullmatch, words))
        and all(re.fullmatch(r"[\w+-]*|[\d.e+-]+", string) for string in strings)
    )
