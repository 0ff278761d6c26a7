"""One sample with its reference outputs."""

from dataclasses import dataclass, field

from convcheck.data.sample import Sample
from convcheck.envelopes.allowance import Allowance
from convcheck.tensors import Array, Tensors

Allowances = dict[str, Allowance]
"""An allowance for each output, by name."""


@dataclass(frozen=True)
class Case:
    """A sample and the outputs that every check is compared with on it."""

    sample: Sample
    reference: Tensors
    graph_outputs: Tensors | None = None
    """The outputs of the `graph` check, if it ran."""
    allowances: dict[tuple[str, bool], Allowances] = field(default_factory=dict, repr=False)
    """A cache of the allowances measured for this sample, keyed by `(ErrorModel.key, thorough)`."""
    overruled: Tensors = field(default_factory=dict, repr=False)
    """The outputs that the reference's runtime has computed wrongly. `reference` holds the right ones."""
    disputed: Tensors = field(default_factory=dict, repr=False)
    """The float64 results that disagree with the reference, where it is not known which of the two is right."""

    def graph_output(self, name: str) -> Array | None:
        """Return one output of the `graph` check, or None if it did not run or lacks that output."""
        return (self.graph_outputs or {}).get(name)
