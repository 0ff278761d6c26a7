"""The user's settings for the verdict: tolerances, outputs in any order, and limits on accuracy."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from convcheck.envelopes.allowance import Tolerance
from convcheck.envelopes.matching import RowAxes, detection_axes, find_row_axes, split_axis
from convcheck.errors import UsageError, listing, suggestion
from convcheck.graph.model import Graph
from convcheck.judge.case import Case
from convcheck.judge.loss import Gates
from convcheck.judge.padding import padding_of, without_padding
from convcheck.judge.task import Task
from convcheck.tensors import Tensors, show_shape


@dataclass(frozen=True)
class Rules:
    """How the user wants outputs judged. By default, each is judged by its envelope alone."""

    tolerance: Tolerance | None = None
    """The tolerance of every output that has none in `output_tolerances`."""
    output_tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    any_order: tuple[str, ...] = ()
    """The outputs whose rows belong together, and may come in any order. Each is `OUTPUT` or `OUTPUT@AXIS`."""
    task: Task = field(default_factory=Task)
    row_axes: RowAxes = ()
    """The same outputs with their axes, or else the detections. `for_model` finds them."""
    probe: bool | None = None
    """Whether to run probes. By default, only generated samples get them."""
    only: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    mask_by: str | None = None
    """The input that is 0 at the positions which are not judged."""
    gates: Gates = field(default_factory=Gates)

    def without_limits(self) -> "Rules":
        """Keep only the rules that say what is compared."""
        return Rules(row_axes=self.row_axes, only=self.only, ignore=self.ignore, mask_by=self.mask_by)

    def judged(self, outputs: Tensors) -> Tensors:
        """Keep the outputs that `only` and `ignore` leave."""
        return {name: outputs[name] for name in outputs if name in (self.only or outputs) and name not in self.ignore}

    def unmasked(self, case: Case, outputs: Tensors) -> Tensors:
        """Give a check's outputs the reference's values at the positions that are not judged."""
        mask = case.sample.inputs.get(self.mask_by or "")
        return outputs if mask is None else without_padding(outputs, case.reference, mask)

    def notes(self, inputs: Tensors, reference: Tensors) -> list[str]:
        """Say what is not judged."""
        notes = []
        if left_out := [name for name in reference if name not in self.judged(reference)]:
            notes.append(f"outputs that were not judged: {listing(left_out, 20)}")
        if self.mask_by:
            names = listing(self._masked_outputs(inputs, reference), 20)
            notes.append(f"the positions where '{self.mask_by}' is 0 were not judged, in: {names}")
        return notes

    def tolerance_for(self, output: str) -> Tolerance | None:
        return self.output_tolerances.get(output, self.tolerance)

    def as_arguments(self) -> dict[str, object]:
        """Give the keyword arguments that set these rules, as far as they need no config file."""
        arguments: dict[str, object] = dict(dataclasses.asdict(self.tolerance)) if self.tolerance else {}
        if self.any_order:
            arguments["any_order"] = list(self.any_order)
        selection = {"only": list(self.only), "ignore": list(self.ignore), "mask_by": self.mask_by}
        return arguments | self.gates.as_arguments() | {name: value for name, value in selection.items() if value}

    def for_model(self, graph: Graph | None, inputs: Tensors, reference: Tensors) -> "Rules":
        """Fit the rules to a model, given one sample of it. Raise `UsageError` if they do not fit."""
        self._check_names(list(reference))
        if reference and not self.judged(reference):
            raise UsageError("--only and --ignore leave no output to judge. Leave one in.")
        self._check_mask(inputs, reference)
        if self.any_order:
            return dataclasses.replace(self, row_axes=find_row_axes(self.any_order, graph, inputs, reference))
        return self if graph is None else dataclasses.replace(self, row_axes=detection_axes(graph, inputs, reference))

    def _masked_outputs(self, inputs: Tensors, reference: Tensors) -> list[str]:
        judged = self.judged(reference)
        return [name for name in judged if padding_of(inputs[str(self.mask_by)], name, judged) is not None]

    def _check_mask(self, inputs: Tensors, reference: Tensors) -> None:
        name = self.mask_by
        if name is None:
            return
        if name not in inputs:
            raise UsageError(
                f"--mask-by names '{name}', which is not fed.{suggestion(name, inputs)} "
                f"The inputs are: {listing(inputs, 20)}."
            )
        if (inputs[name] < 0).any():
            raise UsageError(f"--mask-by takes an input that is 0 on the padding, but '{name}' has negative values.")
        if not self._masked_outputs(inputs, reference):
            shape = show_shape(inputs[name].shape)
            raise UsageError(f"no judged output starts with the shape of '{name}', {shape}. Leave --mask-by out.")

    def _check_names(self, known: list[str]) -> None:
        """Refuse a rule that names an unknown output, so that a typo does not silently disable the rule."""
        named = [
            *self.only,
            *self.ignore,
            *self.output_tolerances,
            *(split_axis(entry, known)[0] for entry in self.any_order),
        ]
        if self.task.output:
            named.append(self.task.output)
        for name in named:
            if name not in known:
                raise UsageError(
                    f"a rule names the output '{name}', which the model lacks.{suggestion(name, known)} "
                    f"Its outputs are: {listing(known, 20)}."
                )
