"""The search for each kind of check. A new kind of `Candidate` needs a `Locator` here."""

from typing import Any

from convcheck.engine.backends import AcceleratorCandidate, BackendCandidate, GraphCandidate, ImporterCandidate
from convcheck.engine.candidate import Candidate
from convcheck.engine.ports import PortCandidate
from convcheck.locate.locator import Locator
from convcheck.locate.strategies.accelerator import AcceleratorLocator
from convcheck.locate.strategies.backend import BackendLocator
from convcheck.locate.strategies.graph import GraphLocator
from convcheck.locate.strategies.importer import ImporterLocator
from convcheck.locate.strategies.port import PortLocator

LOCATORS: dict[type[Candidate], type[Locator[Any]]] = {
    GraphCandidate: GraphLocator,
    BackendCandidate: BackendLocator,
    AcceleratorCandidate: AcceleratorLocator,
    ImporterCandidate: ImporterLocator,
    PortCandidate: PortLocator,
}
