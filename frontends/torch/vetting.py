"""Finding what would run as code when torch loads a .pt2 or TorchScript archive.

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

_PLAIN_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.*|data/weights/weight_\d+|data/constants/tensor_\d+"
)
_CONFIG = re.compile(r"data/(weights|constants)/\w+_config\.json")
_TENSOR_PICKLE = re.compile(r"data/(sample_inputs|weights|constants)/\w+\.pt")
_TARGET = re.compile(r"torch\.ops\.\w+\.\w+(\.\w+)?|(_operator|math)\.[a-z]\w*|torch\.(_?sym_\w+)")
_NAME = re.compile(r"[\w.@:/ -]*")
_REACHES_OUT = re.compile(
    r"\b(from_file|_?print|(torch|aten)\.save|_operator\.(call|attrgetter|methodcaller|itemgetter)"
    r"|ops\.(c10d|_c10d\w*|_dtensor|debugprims|inductor\w*|profiler|symm_mem))\b"
)
# Free text that torch keeps as text.
_COMMENTARY = frozenset({"metadata", "torch_version"})
_SYMBOLIC = frozenset({"expr_str", "guards_code"})
_EXPRESSION_NODES = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Tuple),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load),
)
_EXPRESSION_WORDS = re.compile(
    r"[A-Z][A-Za-z0-9]*|[a-z]{1,3}\d+|OpaqueUnaryFn_[a-z0-9]+|oo|int_oo|true|false"
    r"|size|stride|storage_offset|math|floor|ceil|ceiling|trunc|max|min|abs|round|int|float"
)


def vet_program(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        _refuse(path, [risk for member in archive.infolist() for risk in _member_risks(archive, member)])


def vet_torchscript(path: Path) -> None:
    """TorchScript runs in torch's interpreter, where only a few operators reach outside their tensors."""
    with zipfile.ZipFile(path) as archive:
        sources = [
            archive.read(m).decode(errors="replace") for m in archive.infolist() if m.filename.lower().endswith(".py")
        ]
    found = (match[0] for source in sources for match in _REACHES_OUT.finditer(source))
    _refuse(path, [f"the operator {name}" for name in found if "print" not in name])


def _refuse(path: Path, risks: list[str]) -> None:
    if risks:
        raise UsageError(
            f"loading {path} would run code from it: {listing(dict.fromkeys(risks))}. "
            "If you trust the file, pass --trust-code."
        )


def _member_risks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[str]:
    name = member.filename.partition("/")[2]
    if re.fullmatch(r"models/\w+\.json", name):
        yield from _text_risks(json.loads(archive.read(member)), "")
    elif _CONFIG.fullmatch(name):
        for weight, entry in json.loads(archive.read(member))["config"].items():
            yield from _text_risks(weight, "name")
            if not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
                yield f"the pickled object {weight!r}"
            elif entry["use_pickle"]:
                payload = f"{member.filename.rpartition('/')[0]}/{entry['path_name']}"
                yield from _pickle_risks(archive.read(payload), name)
    elif _TENSOR_PICKLE.fullmatch(name):
        yield from _pickle_risks(archive.read(member), name)
    elif not _PLAIN_MEMBER.fullmatch(name) and not member.is_dir():
        yield f"the member {name!r}"


def _pickle_risks(data: bytes, name: str) -> Iterator[str]:
    if not data:
        return
    try:
        torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        yield f"{named[1] if named else 'a pickle'} in {name}"


def _text_risks(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for inner, item in value.items():
            if inner not in _COMMENTARY:
                yield from _text_risks(inner, "expr_str" if key == "range_constraints" else "name")
                yield from _text_risks(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _text_risks(item, key)
    elif isinstance(value, str) and not _is_harmless(value, key):
        yield f"the {key} {value[:60]!r}"


def _is_harmless(text: str, key: str) -> bool:
    if key == "target":
        return bool(_TARGET.fullmatch(text)) and not _REACHES_OUT.search(text)
    if key in _SYMBOLIC:
        return _is_arithmetic(text)
    if key in ("in_spec", "out_spec"):
        return not any(_text_risks(json.loads(text), "name"))
    if key == "context":  # An enum or a defaultdict here makes torch import the module that it names.
        return not re.search("__enum__|default_factory", decoded := json.dumps(_json_or_text(text))) and not any(
            _text_risks(json.loads(decoded), "name")
        )
    if key in ("as_string", "as_strings"):  # An argument's text, such as an equation, may end up between quotes.
        return not re.search(r"""['"\\\n\r]""", text)
    return bool(_NAME.fullmatch(text))


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _is_arithmetic(text: str) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except SyntaxError:
        return False
    words = [n.id for n in nodes if isinstance(n, ast.Name)] + [n.attr for n in nodes if isinstance(n, ast.Attribute)]
    # SymPy evaluates a string that it is given as an argument.
    strings = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    return (
        all(isinstance(node, _EXPRESSION_NODES) for node in nodes)
        and all(map(_EXPRESSION_WORDS.fullmatch, words))
        and all(re.fullmatch(r"[\w+-]*|[\d.e+-]+", string) for string in strings)
    )
