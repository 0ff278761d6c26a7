"""The table of operators.

A function's positional parameters are the node's inputs, and its keyword parameters are the attributes, so an
attribute that it does not name makes the node unsupported. The annotations say what each argument becomes:

- `Tensor`, or a list of them for an ONNX sequence;
- `int`, `float`, `bool` or a list of those: a Python value, whether the node has it as an input or, in
  older opsets, as an attribute of the same name;
- `Literal[...]`: the only values that are supported;
- `torch.dtype`: an ONNX element type; `Body`: a branch or loop body.

A parameter named `outputs` gets the number of the node's outputs. An operator that can have several outputs returns
a tuple.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)

_TABLE: dict[str, dict[int, Function]] = {}


def operator(*names: str, since: int = 1) -> Callable[[_F], _F]:
    """Register a function for the operators `names`, from opset `since` until a later registration."""

    def register(function: _F) -> _F:
        for name in names:
            _TABLE.setdefault(name, {})[since] = function
        return function

    return register


def lookup(name: str, opset: int) -> Function | None:
    """Return the function that implements an operator in this opset, or None."""
    versions = [since for since in _TABLE.get(name, {}) if since <= opset]
    return _TABLE[name][max(versions)] if versions else None
