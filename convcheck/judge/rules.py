"""What the user has asked of the verdict, beyond the envelope."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from convcheck.errors import UsageError, listing, suggestion
from convcheck.judge.allowance import Tolerance
from convcheck.judge.task import Task


@dataclass(frozen=True)
class Rules:
    tolerance: Tolerance | None = None
    output_tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    any_order: tuple[str, ...] = ()
    """Outputs whose rows belong together, and may come in any order."""
    task: Task = field(default_factory=Task)

    def tolerance_for(self, output: str) -> Tolerance | None:
        return self.output_tolerances.get(output, self.tolerance)

    def check_names(self, outputs: Iterable[str]) -> None:
        """A rule for a misspelt output must not pass for one that was applied."""
        known = list(outputs)
        for name in [*self.output_tolerances, *self.any_order, *filter(None, [self.task.output])]:
            if name not in known:
                raise UsageError(
                    f"a rule names the output '{name}', which the model lacks.{suggestion(name, known)} "
                    f"Its outputs are: {listing(known, 20)}."
                )
