"""The user's settings for the verdict: tolerances, outputs in any order, and limits on accuracy."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from convcheck.envelopes.allowance import Tolerance
from convcheck.envelopes.matching import RowAxes, detection_axes, find_row_axes, split_axis
from convcheck.errors import UsageError, listing, suggestion
from convcheck.graph.model import Graph
from convcheck.judge.task import Task
from convcheck.tensors import Tensors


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

    def tolerance_for(self, output: str) -> Tolerance | None:
        return self.output_tolerances.get(output, self.tolerance)

    def as_arguments(self) -> dict[str, object]:
        """Give the keyword arguments that set these rules, as far as they need no config file."""
        arguments: dict[str, object] = dict(dataclasses.asdict(self.tolerance)) if self.tolerance else {}
        if self.any_order:
            arguments["any_order"] = list(self.any_order)
        return arguments

    def for_model(self, graph: Graph | None, inputs: Tensors, reference: Tensors) -> "Rules":
        """Fit the rules to a model, given one sample of it. Raise `UsageError` if they do not fit."""
        self._check_names(list(reference))
        if self.any_order:
            return dataclasses.replace(self, row_axes=find_row_axes(self.any_order, graph, inputs, reference))
        return self if graph is None else dataclasses.replace(self, row_axes=detection_axes(graph, inputs, reference))

    def _check_names(self, known: list[str]) -> None:
        """Refuse a rule that names an unknown output, so that a typo does not silently disable the rule."""
        named = [*self.output_tolerances, *(split_axis(entry, known)[0] for entry in self.any_order)]
        if self.task.output:
            named.append(self.task.output)
        for name in named:
            if name not in known:
                raise UsageError(
                    f"a rule names the output '{name}', which the model lacks.{suggestion(name, known)} "
                    f"Its outputs are: {listing(known, 20)}."
                )
