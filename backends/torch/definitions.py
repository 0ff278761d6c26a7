"""The source text of the operators' functions, which a generated module copies or inlines."""

import ast
import copy
import functools
import inspect
from collections import Counter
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
    """Return every function and type alias in `operators`, by name."""
    library: dict[str, _Definition] = {}
    for family_name, family in inspect.getmembers(operators, inspect.ismodule):
        if family_name == "table":
            continue
        text = inspect.getsource(family)
        lines = text.splitlines()
        for tree in ast.parse(text).body:
            if isinstance(tree, ast.FunctionDef | ast.Assign):
                name = tree.name if isinstance(tree, ast.FunctionDef) else ast.unparse(tree.targets[0])
                assert name not in library, f"{name} is defined in two families"
                # A function's line number is that of its `def`, which leaves the decorator out.
                library[name] = _Definition("\n".join(lines[tree.lineno - 1 : tree.end_lineno]), tree)
    return library


def function_names() -> Iterable[str]:
    """Return the names that copied definitions may take in a generated module."""
    return _library()


def definitions_of(functions: Iterable[Function]) -> list[str]:
    """Return the source of `functions` and of all that they use, dependencies first."""
    ordered: dict[str, str] = {}

    def visit(name: str) -> None:
        if name in _library() and name not in ordered:
            for used in _free_names(_library()[name].tree):
                visit(used)
            ordered[name] = _library()[name].text

    for function in functions:
        visit(function.__name__)
    return list(ordered.values())


def import_lines(source: str) -> str:
    """Return the imports that `source` needs, with a blank line after those of the standard library."""
    used = set(_free_names(ast.parse(source)))
    text = "\n".join(line for name, line in _IMPORTS.items() if name in used)
    return text.replace("import torch", "\nimport torch", 1)


def _free_names(tree: ast.AST) -> list[str]:
    """Return the names that `tree` uses but never binds."""
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return [node.id for node in names if node.id not in bound]


def inline_call(function: Function, arguments: list[str], keywords: dict[str, str]) -> str | None:
    """Return the call as one expression, if the function is a single `return` that uses each argument at most once."""
    tree = _library()[function.__name__].tree
    assert isinstance(tree, ast.FunctionDef)
    statement = tree.body[0]
    if not isinstance(statement, ast.Return) or statement.value is None:
        return None
    signature = inspect.signature(function)
    uses = Counter(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
    for name in uses.keys() - IMPORTED_NAMES:
        if uses[name] > 1 or name not in signature.parameters:
            return None
    replacements = {name: repr(parameter.default) for name, parameter in signature.parameters.items()}
    for name, argument in signature.bind(*arguments, **keywords).arguments.items():
        is_variadic = isinstance(argument, tuple)
        replacements[name] = f"[{', '.join(argument)}]" if is_variadic else argument

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            if node.id in replacements:
                return ast.parse(replacements[node.id], mode="eval").body
            return node

    return ast.unparse(Substitute().visit(copy.deepcopy(statement.value)))
