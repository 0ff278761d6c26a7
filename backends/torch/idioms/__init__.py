"""How a person would write the usual forms of operators: `nn.Conv2d`, `x[:, 0]`, `x.mean(-1)`.

An idiom gets the writer, the node, and the arguments of the operator's function, less the attributes that have their
defaults. It gives an expression for each result, or None. Where it gives None, or does not name an attribute, the
source calls the operator's function instead.
"""

from collections.abc import Callable, Sequence

from ..operators.table import Function
from . import expressions, layers, recurrent, windows

Idiom = Callable[..., str | Sequence[str] | None]

IDIOMS: dict[Function, Idiom] = {**expressions.IDIOMS, **layers.IDIOMS, **recurrent.IDIOMS, **windows.IDIOMS}
