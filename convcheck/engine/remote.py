"""What the loop needs of a cluster: other machines compute the outputs, and this one judges them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from convcheck.data.sample import Sample
from convcheck.engine.candidate import Candidate, History
from convcheck.errors import CheckStopped
from convcheck.tensors import Tensors


@dataclass(frozen=True)
class RemoteResults:
    """What another machine has computed for one sample. The mappings are keyed by the checks' names."""

    reference: Tensors | None
    """None if this machine must provide it."""
    outputs: Mapping[str, Tensors | CheckStopped]
    histories: Mapping[str, History]

    def collect(self, candidate: Candidate) -> Tensors:
        """Return a candidate's outputs or raise its error, as if it had run here."""
        candidate.history.extend(self.histories.get(candidate.name, History()))
        outputs = self.outputs[candidate.name]
        if isinstance(outputs, CheckStopped):
            raise outputs
        return outputs


class Remote(Protocol):
    """Runs the reference and the backends on other machines. Ports stay on this one."""

    note: str
    """Says in the report where the samples ran."""

    def run(self, samples: Iterable[Sample], skipped: int) -> Iterator[tuple[Sample, RemoteResults | None]]:
        """Yield each sample with its results, in order. The first `skipped` are not run, and get None."""
