"""The user's settings for the verdict: tolerances, outputs in any order, and limits on accuracy."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from convcheck.errors import UsageError, listing, suggestion
from convcheck.judge.allowance import Tolerance
from convcheck.judge.task import Task


@dataclass(frozen=True)
class Rules:
    """How the user wants outputs judged. By default, each is judged by its envelope alone."""

    tolerance: Tolerance | None = None
    """The tolerance of every output that has none in `output_tolerances`."""
    output_tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    any_order: tuple[str, ...] = ()
    """The outputs whose rows belong together, and may come in any order."""
    task: Task = field(default_factory=Task)

    def tolerance_for(self, output: str) -> Tolerance | None:
        return self.output_tolerances.get(output, self.tolerance)

    def check_names(self, outputs: Iterable[str]) -> None:
        """Raise `UsageError` if a rule names an unknown output, so that a typo does not silently disable the rule."""
        known = list(outputs)
        named = [*self.output_tolerances, *self.any_order]
        if self.task.output:
            named.append(self.task.output)
        for name in named:
            if name not in known:
                raise UsageError(
                    f"a rule names the output '{name}', which the model lacks.{suggestion(name, known)} "
                    f"Its outputs are: {listing(known, 20)}."
                )
