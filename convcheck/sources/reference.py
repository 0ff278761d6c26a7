"""The outputs that every check must match: the source's own, or those stored with the data."""

from convcheck.data.sample import Dataset, Sample
from convcheck.errors import CheckStopped, UsageError, listing
from convcheck.judge.allowance import LIMIT, by_scale, distance
from convcheck.plugins import Description
from convcheck.sources.client import SourceClient
from convcheck.sources.pairing import Pairing
from convcheck.tensors import Tensors, specs_of


class Reference:
    """Making one runs the source on the first sample, so inputs that it refuses are refused early."""

    def __init__(self, source: SourceClient, first: Sample, dataset: Dataset, renamed: dict[str, str]) -> None:
        self._source = source
        self.is_stored = dataset.stored_in is not None
        self.name = f"stored outputs ({dataset.stored_in})" if self.is_stored else source.description.framework
        self.notes: list[str] = []
        self.nondeterministic: tuple[str, ...] = ()
        """The outputs that differ between two runs by more than rounding."""
        self._names: dict[str, str] = {}
        own = self._run(first)
        if first.expected is None:
            self._compare_with_itself(own, self._run(first))
        else:
            self._compare_with_stored(own, first.expected, dataset, renamed)
        self.first = own if first.expected is None else self.outputs(first)

    def outputs(self, sample: Sample) -> Tensors:
        if sample.expected is None:
            return self._run(sample)
        return {self._names.get(name, name): array for name, array in sample.expected.items()}

    def _run(self, sample: Sample) -> Tensors:
        try:
            outputs = self._source.run(sample.inputs)
        except CheckStopped as error:
            shapes = " ".join(map(str, specs_of(sample.inputs)))
            raise UsageError(
                f"{self._source.label} does not run on sample {sample.name} ({shapes}): {error}. "
                "Give inputs that it takes, with --input or --data."
            ) from error
        if not outputs:
            raise UsageError(f"{self._source.label} returns no tensors, so there is nothing to compare. Return some.")
        return outputs

    def _compare_with_itself(self, first: Tensors, second: Tensors) -> None:
        self.nondeterministic = tuple(_differing(first, second))
        jitter = {
            name: distance(second[name], y).max(initial=0)
            for name, y in first.items()
            if name not in self.nondeterministic
        }
        if self.nondeterministic:
            self.notes.append(
                f"the reference differs between two runs on one sample, in {listing(map(repr, self.nondeterministic))}"
            )
        elif any(jitter.values()):
            self.notes.append(
                f"the reference differs between two runs on one sample, by up to {max(jitter.values()):.2g}"
            )

    def _compare_with_stored(self, own: Tensors, stored: Tensors, dataset: Dataset, renamed: dict[str, str]) -> None:
        """A stored output that the model lacks keeps its name, and every check then fails for missing it."""
        if not stored:
            raise UsageError(f"{dataset.stored_in} holds no outputs. Save them again.")
        usable = {ours: theirs for ours, theirs in renamed.items() if theirs in stored}
        pairs = Pairing(str(dataset.stored_in), Description("", "", ()), usable).pair_outputs(stored, own)
        self._names = {theirs: ours for ours, theirs in pairs.items()}
        if unchecked := [name for name in own if name not in pairs]:
            self.notes.append(f"nothing is stored for {listing(map(repr, unchecked))}, which went unchecked")
        now = self._source.fingerprint() if dataset.fingerprint else None
        differing = _differing({ours: stored[theirs] for ours, theirs in pairs.items()}, own)
        if now not in (None, dataset.fingerprint):
            self.notes.append(
                "the model has changed since this data was recorded; the recorded outputs are the reference"
            )
        elif differing:
            self.notes.append(
                f"the model itself does not give the stored {listing(map(repr, differing))}: it may have changed since"
            )


def _differing(wanted: Tensors, got: Tensors) -> list[str]:
    return [
        name
        for name, y in wanted.items()
        if name not in got or got[name].shape != y.shape or by_scale(y).worst(got[name], y) > LIMIT
    ]
