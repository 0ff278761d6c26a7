"""How a person would write the usual forms of operators: `nn.Conv2d`, `x[:, 0]`, `x.mean(-1)`.

An idiom gets the writer, the node, and the arguments of the operator's function, without attributes that are at their
defaults. It returns an expression for each result, or None. If it returns None, or has no parameter for one of the
attributes, the generated source calls the operator's function instead.
"""

from collections.abc import Callable, Sequence

from ..operators.table import Function
from . import convolution, expressions, layers, recurrent

Idiom = Callable[..., str | Sequence[str] | None]

IDIOMS: dict[Function, Idiom] = {**expressions.IDIOMS, **layers.IDIOMS, **recurrent.IDIOMS, **convolution.IDIOMS}
