"""The operators' own source, for a generated module to carry or to inline."""

import ast
import copy
import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass

from . import operators
from .operators.table import Function

_IMPORTS = {
    "functools": "import functools",
    "math": "import math",
    "Callable": "from collections.abc import Callable",
    "Path": "from pathlib import Path",
    "Any": "from typing import Any",
    "Literal": "from typing import Literal",
    "torch": "import torch",
    "load_file": "from safetensors.torch import load_file",
    "Tensor": "from torch import Tensor, nn",
    "F": "from torch.nn import functional as F",
}
IMPORTED_NAMES = frozenset([*_IMPORTS, "nn"])


@dataclass(frozen=True)
class _Definition:
    text: str
    tree: ast.FunctionDef | ast.Assign


@functools.cache
def _library() -> dict[str, _Definition]:
    found: dict[str, _Definition] = {}
    for family_name, family in inspect.getmembers(operators, inspect.ismodule):
        if family_name == "table":
            continue
        text = inspect.getsource(family)
        for tree in ast.parse(text).body:
            if isinstance(tree, ast.FunctionDef | ast.Assign):
                name = tree.name if isinstance(tree, ast.FunctionDef) else ast.unparse(tree.targets[0])
                assert name not in found, f"{name} is defined in two families"
                # A function's line number is that of its `def`, which leaves the decorator out.
                found[name] = _Definition("\n".join(text.splitlines()[tree.lineno - 1 : tree.end_lineno]), tree)
    return found


def function_names() -> Iterable[str]:
    return _library()


def definitions(functions: Iterable[Function]) -> list[str]:
    """The source of `functions`, each after all that it uses."""
    ordered: dict[str, str] = {}

    def visit(name: str) -> None:
        if name in _library() and name not in ordered:
            for used in _free_names(_library()[name].tree):
                visit(used)
            ordered[name] = _library()[name].text

    for function in functions:
        visit(function.__name__)
    return list(ordered.values())


def imports(source: str) -> str:
    used = set(_free_names(ast.parse(source)))
    text = "\n".join(line for name, line in _IMPORTS.items() if name in used)
    return text.replace("import torch", "\nimport torch", 1)


def _free_names(tree: ast.AST) -> list[str]:
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return [node.id for node in names if node.id not in bound]


def inlined(function: Function, arguments: list[str], keywords: dict[str, str]) -> str | None:
    """The call as one expression, if the function is a single `return` that uses each argument at most once."""
    tree = _library()[function.__name__].tree
    assert isinstance(tree, ast.FunctionDef)
    statement = tree.body[0]
    if not isinstance(statement, ast.Return) or statement.value is None:
        return None
    signature = inspect.signature(function)
    names = [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
    if any(names.count(name) > 1 or name not in signature.parameters for name in set(names) - IMPORTED_NAMES):
        return None
    texts = {name: repr(parameter.default) for name, parameter in signature.parameters.items()}
    for name, given in signature.bind(*arguments, **keywords).arguments.items():
        texts[name] = f"[{', '.join(given)}]" if isinstance(given, tuple) else given

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.parse(texts[node.id], mode="eval").body if node.id in texts else node

    return ast.unparse(Substitute().visit(copy.deepcopy(statement.value)))
