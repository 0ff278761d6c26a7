"""A port that keeps one path through the source's code, as a trace or an export does."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from convcheck.diagnose.mistakes import Mistake
from convcheck.graph.origin import Origin
from convcheck.tensors import Tensors, is_float

_SCALES = (0.1, 0.0, 10.0, -1.0, 0.01, 100.0)


@dataclass(frozen=True)
class Paths:
    """The two models, as far as this search needs them. Each function gives None if its model does not run."""

    in_source: Callable[[Tensors], list[str] | None]
    """The lines that the source goes through."""
    in_port: Callable[[Tensors], list[str] | None]
    agree: Callable[[Tensors], bool | None]


def frozen_branch(paths: Paths, failing: Tensors, others: Iterable[Tensors]) -> Mistake | None:
    """Look for inputs on which the port is right, and on which only the source takes another path."""
    wrong_path = paths.in_source(failing)
    if not wrong_path:
        return None
    for inputs in (*others, *_rescaled(failing)):
        path = paths.in_source(inputs)
        test = None if path is None else _last_shared_line(path, wrong_path)
        if test is None or not paths.agree(inputs):
            continue
        if paths.in_port(inputs) != paths.in_port(failing):
            return None
        hint = (
            f"the port is right where the test at {test} goes the other way, so it seems to keep one path through it, "
            "as a trace does. Script the model, or write the test with torch.cond or torch.where"
        )
        return Mistake(hint, "", (), origin=Origin(source=test))
    return None


def _rescaled(inputs: Tensors) -> Iterator[Tensors]:
    for scale in _SCALES if any(is_float(array.dtype) for array in inputs.values()) else ():
        yield {name: (x * scale).astype(x.dtype) if is_float(x.dtype) else x for name, x in inputs.items()}


def _last_shared_line(first: list[str], second: list[str]) -> str | None:
    """Find the line after which two runs part. Return None if they never do."""
    if first == second:
        return None
    parting = (step for step, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    step = next(parting, min(len(first), len(second)))
    return first[step - 1] if step else None
