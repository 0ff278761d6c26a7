"""One sample with its reference outputs."""

from dataclasses import dataclass, field

from convcheck.data.sample import Sample
from convcheck.judge.allowance import Allowance
from convcheck.tensors import Tensors

Allowances = dict[str, Allowance]


@dataclass(frozen=True)
class Case:
    sample: Sample
    reference: Tensors
    graph_outputs: Tensors | None = None
    """The outputs of the `graph` check, if it ran."""
    allowances: dict[tuple[str, bool], Allowances] = field(default_factory=dict, repr=False)
    """What the error_model of each precision has worked out for it, quickly or thoroughly."""
