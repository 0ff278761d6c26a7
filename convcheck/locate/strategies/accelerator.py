"""Locating the faults of an accelerator, which may lie in one of its regions or in the host module."""

from collections.abc import Sequence
from typing import ClassVar, cast

from convcheck.build.offload import Offload
from convcheck.build.spec import Spec
from convcheck.graph.model import Node
from convcheck.graph.plan import Action
from convcheck.locate.runner import Finding
from convcheck.locate.strategies.backend import BackendLocator
from convcheck.locate.suspect import Suspect
from convcheck.results import Stage


class AcceleratorSuspect(Suspect):
    fallbacks: ClassVar[tuple[Action, ...]] = ("host", *Suspect.fallbacks)

    def stage_after_lowering(self, nodes: Sequence[Node], finding: Finding) -> Stage:
        is_offloaded = bool(finding.info.regions) or self.region_of(nodes) is not None
        return "region" if is_offloaded else "host"

    def runner_script(self, stage: Stage) -> str | None:
        offload = cast(Offload, self.backend_in_precision())
        return offload.region_engine.reproducer() if stage == "region" else offload.host.reproducer()


class AcceleratorLocator(BackendLocator):
    suspect_class = AcceleratorSuspect

    @property
    def spec(self) -> Spec:
        """A part may well hold only nodes that the accelerator declines, and must not fail for that."""
        return self.candidate.spec.without("require-full")
