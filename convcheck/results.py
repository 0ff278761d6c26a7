"""The report: what was compared, and how each check came out."""

import dataclasses
import json
import math
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from convcheck import registry
from convcheck.errors import Status, counted, listing
from convcheck.files import save_files

SCHEMA = 1
GRAPH_CHECK = "graph"
LOG_NAME = "convcheck.log"
UNSAVED = ("log", "files", "folder", "baseline")
"""The fields of a report that are no part of its JSON."""
_PAGES = {"report.html": "html", "report.md": "markdown", "junit.xml": "junit"}

Verdict = Literal["pass", "fail", "incomplete"]
Stage = Literal["translation", "passes", "lowering", "schedules", "backend", "region", "host", "precision", "port"]


@dataclass(frozen=True)
class Element:
    """One element of one sample's output."""

    sample: str
    index: tuple[int, ...]
    got: float | None
    """In a report that was read back, None stands for any figure that is not finite."""
    reference: float | None


@dataclass(frozen=True)
class Output:
    """How one output differs from the reference, over all samples. A figure that has no value is None."""

    name: str
    status: Status
    message: str = ""
    simulated: bool = False
    shape: tuple[int, ...] = ()
    dtype: str = ""
    max_abs: float | None = None
    mean_abs: float | None = None
    max_rel: float | None = None
    rms: float | None = None
    cosine: float | None = None
    snr_db: float | None = None
    min_atol: float | None = None
    """The smallest absolute tolerance that would pass alone; `min_rtol` is the smallest relative one."""
    min_rtol: float | None = None
    histogram: dict[str, int] = field(default_factory=dict)
    z: float | None = None
    """The largest error in units of what `rule` allows for rounding. Up to 4 passes."""
    rule: str = ""
    """`envelope`, `scale-relative`, `tolerance` or `exact`."""
    resolution: float | None = None
    """The error that a typical element was allowed, as a share of its size."""
    failed_samples: int = 0
    worst: Element | None = None


@dataclass(frozen=True)
class Change:
    """A labelled row whose predicted class is not the reference's."""

    sample: str
    row: int
    label: int
    reference: int
    got: int


@dataclass(frozen=True)
class Region:
    """Nodes that an accelerator runs as one engine."""

    engine: str
    nodes: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    flops: int = 0
    status: Status | None = None
    """Alone, on the reference's values; None if that was not tried."""
    z: float | None = None


@dataclass(frozen=True)
class Offloading:
    """The shares of the nodes and of the FLOPs that are in regions."""

    nodes: float
    flops: float
    host: dict[str, str]
    """Why each other node stayed on the host."""
    places: tuple[int, ...]
    """For each node in order, the number of its region, or -1."""


@dataclass(frozen=True)
class Culprit:
    """A node that is wrong on its own, or the smallest group that is wrong together."""

    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    module: str
    source: str
    reproducer: str | None
    """A folder, relative to the one that the report is saved in."""
    stage: Stage
    message: str
    max_abs: float | None = None
    z: float | None = None
    region: int | None = None


@dataclass(frozen=True)
class Search:
    complete: bool
    message: str
    """Why it blames no node, or how far it got."""
    sample: str
    builds: tuple[int, ...]
    """The number of nodes in each part that it built."""
    seconds: float
    suspects: tuple[str, ...]
    """What an unfinished search had left; or, where the error builds up, all nodes by the error that they add."""


@dataclass(frozen=True)
class Layer:
    """The error of one node: on the reference's inputs (local), and with all that came before it."""

    node: str
    op: str
    module: str
    source: str
    local_max_abs: float | None
    local_z: float | None
    max_abs: float | None
    relative: float | None
    pairing: str = ""


@dataclass(frozen=True)
class Exhibit:
    """One of the worst samples. The pictures are PNG files in base64."""

    sample: str
    output: str
    z: float | None
    picture: str | None
    difference: str | None


@dataclass(frozen=True)
class Baseline:
    path: str
    worse: tuple[str, ...]


@dataclass(frozen=True)
class Kernel:
    """All calls of one kernel or region in one run."""

    name: str
    calls: int
    ms: float
    share: float
    shapes: str
    nodes: tuple[str, ...]
    origins: tuple[str, ...]
    counters: dict[str, int]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    message: str = ""
    simulated: bool = False
    samples: int = 0
    outputs: tuple[Output, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    regions: tuple[Region, ...] = ()
    metrics: dict[str, int | float] = field(default_factory=dict)
    changed: tuple[Change, ...] = ()
    """The first 100."""
    latency_ms: dict[str, int | float] = field(default_factory=dict)
    """A rough guide, unless `bench` took it."""
    notes: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
    """The input shapes that it was built for, where it is built once for each."""
    durations_s: dict[str, float] = field(default_factory=dict)
    search: Search | None = None
    exhibits: tuple[Exhibit, ...] = ()
    partition: Offloading | None = None
    layers: tuple[Layer, ...] = ()
    profile: tuple[Kernel, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status == "pass"


@dataclass(frozen=True)
class Report:
    """The result of a comparison. `report["relax"]` is the check of that name."""

    model: str
    kind: str
    reference: str
    data: str
    inputs: tuple[str, ...]
    checks: tuple[Check, ...]
    notes: tuple[str, ...] = ()
    durations_s: dict[str, float] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    written: tuple[str, ...] = ()
    """The files and folders that `convert` wrote."""
    command: str = ""
    """What repeats the run."""
    baseline: Baseline | None = None
    log: str = field(default="", repr=False, compare=False)
    """The end of what the frameworks printed. It is saved beside the JSON, not in it."""
    files: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)
    """Reproducers and dumped tensors, under their paths in the report's folder."""
    folder: str = field(default="", repr=False, compare=False)
    """Where the run saved it."""

    @property
    def verdict(self) -> Verdict:
        if any(check.status == "fail" for check in self.checks):
            return "fail"
        ports = [check for check in self.checks if check.name != GRAPH_CHECK]
        return "pass" if ports and all(check.passed for check in self.checks) else "incomplete"

    @property
    def reference_metrics(self) -> dict[str, float]:
        """The reference's own accuracy, on as many samples as any check saw."""
        metrics = max((check.metrics for check in self.checks), key=lambda m: m.get("labelled", 0))
        return {key.removeprefix("reference_"): v for key, v in metrics.items() if key.startswith("reference_")}

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.verdict] if self.baseline is None else int(bool(self.baseline.worse))

    @property
    def headline(self) -> str:
        """The verdict's reason, in a line."""
        groups: dict[str, list[str]] = {}
        for check in sorted(self.checks, key=lambda check: list(_OUTCOMES).index(check.status)):
            groups.setdefault(_OUTCOMES[check.status] + " (simulated)" * check.simulated, []).append(check.name)
        return "; ".join(f"{listing(names)} {outcome}" for outcome, names in groups.items())

    def __getitem__(self, name: str) -> Check:
        for check in self.checks:
            if check.name == name:
                return check
        raise KeyError(f"no check named {name!r}; there are: {listing(c.name for c in self.checks)}")

    def __str__(self) -> str:
        return registry.renderer("terminal")(self)

    def to_json(self) -> str:
        body = dataclasses.asdict(dataclasses.replace(self, files={}))
        body = {key: value for key, value in body.items() if key not in UNSAVED}
        head = {"schema": SCHEMA, "verdict": self.verdict, "reference_metrics": self.reference_metrics}
        return json.dumps(_strict(head | body), indent=1) + "\n"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `report.json` last, after its pages, the log and any reproducers."""
        save_files(Path(folder), {**self.files, LOG_NAME: self.log, **self._pages(), "report.json": self.to_json()})

    def save_pages(self, folder: str | os.PathLike[str]) -> None:
        save_files(Path(folder), self._pages())

    def _pages(self) -> dict[str, str]:
        return {name: registry.renderer(kind)(self) for name, kind in _PAGES.items()}


@dataclass(frozen=True)
class Entry:
    """One model of a suite."""

    name: str
    folder: str
    report: Report | None = field(default=None, compare=False)
    error: str = ""
    """Why it has no report."""

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict if self.report else "incomplete"


@dataclass(frozen=True)
class Suite:
    path: str
    entries: tuple[Entry, ...]

    @property
    def verdict(self) -> Verdict:
        verdicts = {entry.verdict for entry in self.entries}
        return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "incomplete"

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.verdict]

    @property
    def headline(self) -> str:
        counts = Counter(entry.verdict for entry in self.entries)
        words: dict[Verdict, str] = {"fail": "failed", "incomplete": "not fully checked", "pass": "passed"}
        return ", ".join(
            f"{counted(counts[verdict], 'model')} {word}" for verdict, word in words.items() if counts[verdict]
        )

    def to_json(self) -> str:
        models = [
            {"name": e.name, "folder": e.folder, "verdict": e.verdict, "error": e.error}
            | {"checks": {check.name: check.status for check in (e.report.checks if e.report else ())}}
            for e in self.entries
        ]
        return json.dumps({"schema": SCHEMA, "verdict": self.verdict, "models": models}, indent=1) + "\n"


_EXIT_CODES = {"pass": 0, "fail": 1, "incomplete": 3}
_OUTCOMES: dict[Status, str] = {
    "fail": "failed",
    "crashed": "crashed",
    "unavailable": "did not run",
    "unsupported": "could not be built",
    "inconclusive": "proved nothing",
    "pass": "passed",
}


def _strict(value: Any) -> Any:
    """`value` with None for each figure that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
