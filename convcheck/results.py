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
WARNING = "warning: "
"""The start of a note that the user must see even if the check passes."""
UNSAVED = ("log", "files", "folder", "baseline")
"""The fields of a report that are left out of its JSON."""
_PAGES = {"report.html": "html", "report.md": "markdown", "junit.xml": "junit"}
"""The renderer of each page that is saved beside the JSON."""

Verdict = Literal["pass", "fail", "incomplete"]
Stage = Literal[
    "translation", "passes", "lowering", "schedules", "backend", "region", "host", "precision", "port", "calibration"
]


@dataclass(frozen=True)
class Element:
    """One element of one sample's output."""

    sample: str
    index: tuple[int, ...]
    got: float | None
    """The check's value. In a report that was read back from JSON, None stands for NaN or infinity."""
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
    """The smallest absolute tolerance that would pass on its own. `min_rtol` is the smallest relative one."""
    min_rtol: float | None = None
    histogram: dict[str, int] = field(default_factory=dict)
    """The number of absolute errors in each decade, keyed by its lower bound."""
    z: float | None = None
    """The largest error, in units of the rounding error that `rule` expects. Up to 4 passes."""
    rule: str = ""
    """The rule that it was judged by: `envelope`, `scale-relative`, `tolerance` or `exact`."""
    resolution: float | None = None
    """The error that a typical element was allowed, as a share of its magnitude."""
    failed_samples: int = 0
    worst: Element | None = None
    """The element with the largest z."""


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
    """The result of checking this region alone, on the reference's values. None if that was not tried."""
    z: float | None = None
    built: bool | None = None
    """Whether the accelerator's own builder made an engine of it. None in a report that does not say."""
    ran: bool | None = None
    """Whether that engine ran. In a simulation it never does."""


@dataclass(frozen=True)
class Offloading:
    """How a graph is split between an accelerator's regions and the host."""

    nodes: float
    """The share of the nodes that is in regions. `flops` is the share of the FLOPs."""
    flops: float
    host: dict[str, str]
    """For each node that stayed on the host, the reason."""
    places: tuple[int, ...]
    """For each node in order, the number of its region, or -1 for the host."""


@dataclass(frozen=True)
class Culprit:
    """A node that is wrong on its own, or the smallest group that is wrong together."""

    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    module: str
    source: str
    reproducer: str | None
    """The folder of its reproducer, relative to the one that the report is saved in."""
    stage: Stage
    """The stage of the conversion that is at fault."""
    message: str
    max_abs: float | None = None
    z: float | None = None
    region: int | None = None
    port_module: str = ""
    """For a mistake in a port, the layer that has it. `port_source` is the line that calls that layer."""
    port_source: str = ""
    hint: str = ""
    """What differs between the port and the source."""
    proved: bool = False
    """Whether the hint was applied, and the two models then gave the same values there."""
    port_places: tuple[str, ...] = ()
    """The module and the line of every layer of the port that has this mistake."""
    side_by_side: tuple[tuple[str, str, str], ...] = ()
    """What is known of the two layers. Each row has a name, the source's value and the port's."""


@dataclass(frozen=True)
class Search:
    """How the search for a check's culprits went."""

    complete: bool
    message: str
    """Why the search blames no node, or how far it got."""
    sample: str
    builds: tuple[int, ...]
    """The number of nodes in each subgraph that it built."""
    seconds: float
    suspects: tuple[str, ...]
    """The nodes that an unfinished search still suspected.

    If the error builds up with no single culprit, these are all the nodes, ranked by the error that they add.
    """


@dataclass(frozen=True)
class Layer:
    """The error at one node: its own, on the reference's inputs (`local_*`), and the total up to that point."""

    node: str
    op: str
    module: str
    source: str
    local_max_abs: float | None
    local_z: float | None
    max_abs: float | None
    relative: float | None
    """The norm of the total error over the norm of the reference's tensor."""
    pairing: str = ""
    """For a port, which of its tensors was paired with this node's, and how."""


@dataclass(frozen=True)
class QuantizedLayer:
    """What quantizing one layer costs. Its own figures are those of the worst of its quantizers."""

    node: str
    op: str
    module: str
    source: str
    share: float
    """Its share of the power of the outputs' error."""
    output_snr_db: float | None
    """The SNR of the outputs if no other layer were quantized."""
    snr_db: float | None
    clipped: float | None
    """The share of the values that lie beyond the quantizer's range."""
    used_range: float | None
    """The share of that range that the values span."""
    flops: int


@dataclass(frozen=True)
class Loss:
    """How far a check is from the reference, over all samples. With several outputs, it is the worst of each figure."""

    snr_db: float | None = None
    cosine: float | None = None
    agreement: float | None = None
    """The share of the rows whose top class is the reference's."""
    kl: float | None = None
    """The mean Kullback-Leibler divergence of a row's class probabilities from the reference's, in nats."""
    accuracy_drop: float | None = None
    accuracy_drop_interval: tuple[float, float] | None = None
    """A 95% confidence interval for the drop of top-1 accuracy."""

    def __str__(self) -> str:
        parts = []
        if self.snr_db is not None:
            parts.append(f"SNR {self.snr_db:.1f} dB")
        if self.cosine is not None:
            parts.append(f"cosine {self.cosine:.6f}")
        if self.agreement is not None:
            parts.append(f"top class agreement {self.agreement:.1%}")
        if self.accuracy_drop is not None and self.accuracy_drop_interval is not None:
            low, high = self.accuracy_drop_interval
            parts.append(f"accuracy drop {self.accuracy_drop:.2%} (95% confidence interval {low:.2%} to {high:.2%})")
        return ", ".join(parts)


@dataclass(frozen=True)
class Exhibit:
    """One of the worst samples. The pictures are PNG files in base64."""

    sample: str
    output: str
    z: float | None
    picture: str | None
    """A thumbnail of the input, if it is an image."""
    difference: str | None
    """A heat map of the error, if the output is image-like."""


@dataclass(frozen=True)
class Baseline:
    """A comparison with an earlier report."""

    path: str
    worse: tuple[str, ...]
    """A line for each regression."""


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
class ProbeResult:
    """A further sample that was aimed at one kind of fault, such as `seq=1`."""

    name: str
    status: Literal["pass", "fail", "skipped"]
    message: str = ""
    """Why it was skipped, or what the check raised."""


@dataclass(frozen=True)
class Check:
    """The result of comparing one backend, one port or the graph with the reference."""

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
    """The first 100 labelled rows whose predicted class is not the reference's."""
    latency_ms: dict[str, int | float] = field(default_factory=dict)
    """Statistics of the time for one run. They are only a rough guide, unless `bench` measured them."""
    notes: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
    """For each build that needed shapes, those of the sample that it was made for."""
    durations_s: dict[str, float] = field(default_factory=dict)
    search: Search | None = None
    exhibits: tuple[Exhibit, ...] = ()
    partition: Offloading | None = None
    layers: tuple[Layer, ...] = ()
    profile: tuple[Kernel, ...] = ()
    probes: tuple[ProbeResult, ...] = ()
    """The probes that were tried, up to the first that failed. `samples` does not count them."""
    coverage: tuple[str, ...] = ()
    """How far it was tried: its probes, the sizes of each dynamic axis, and the port's edges that were not reached."""
    size_ranges: tuple[str, ...] = ()
    """The shapes that each symbolic build takes, such as `ids:1..x1..512`. `1..` has no end."""
    traceback: str = ""
    """Where in the user's code a port has raised."""
    loss: Loss | None = None
    """Only a check that is quantized, or has gates to meet, has one."""
    quantized_layers: tuple[QuantizedLayer, ...] = ()
    """Ranked by the error that each causes in the outputs."""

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
    """The command or call that repeats the run."""
    baseline: Baseline | None = None
    log: str = field(default="", repr=False, compare=False)
    """The tail of what the frameworks printed. It is saved beside the JSON, not in it."""
    files: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)
    """The contents of reproducers and dumped tensors, keyed by their paths in the report's folder."""
    folder: str = field(default="", repr=False, compare=False)
    """The folder that the run saved the report in."""
    coverage: tuple[str, ...] = ()
    """What no check was tried on: optional inputs, and the source's clips, branches and masks."""
    ports: tuple[str, ...] = ()
    """The names of the checks that are the user's own ports."""

    @property
    def verdict(self) -> Verdict:
        """The overall result. A pass needs every check to pass, and at least one check besides `graph`."""
        if any(check.status == "fail" for check in self.checks):
            return "fail"
        has_port = any(check.name != GRAPH_CHECK for check in self.checks)
        if has_port and all(check.passed for check in self.checks):
            return "pass"
        return "incomplete"

    @property
    def reference_metrics(self) -> dict[str, float]:
        """The reference's own accuracy, taken from the check that saw the most labelled rows."""
        metrics = max(self.checks, key=lambda check: check.metrics.get("labelled", 0)).metrics
        return {key.removeprefix("reference_"): value for key, value in metrics.items() if key.startswith("reference_")}

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def exit_code(self) -> int:
        """The command's exit status. With a baseline, it says only whether anything got worse."""
        if self.baseline is not None:
            return 1 if self.baseline.worse else 0
        return _EXIT_CODES[self.verdict]

    @property
    def headline(self) -> str:
        """A one-line summary: the names of the checks, grouped by outcome, with the worst outcome first."""
        groups: dict[str, list[str]] = {}
        for check in sorted(self.checks, key=lambda check: list(_OUTCOMES).index(check.status)):
            outcome = _OUTCOMES[check.status]
            if check.simulated:
                outcome += " (simulated)"
            if check.passed and check.quantized_layers and str(check.loss or ""):
                outcome += f" with {check.loss}"
            groups.setdefault(outcome, []).append(check.name)
        return "; ".join(f"{listing(names)} {outcome}" for outcome, names in groups.items())

    def __getitem__(self, name: str) -> Check:
        for check in self.checks:
            if check.name == name:
                return check
        raise KeyError(f"no check named {name!r}; there are: {listing(check.name for check in self.checks)}")

    def __str__(self) -> str:
        return registry.renderer("terminal")(self)

    def to_json(self) -> str:
        body = dataclasses.asdict(dataclasses.replace(self, files={}))
        body = {key: value for key, value in body.items() if key not in UNSAVED}
        head = {"schema": SCHEMA, "verdict": self.verdict, "reference_metrics": self.reference_metrics}
        return json.dumps(_without_nonfinite(head | body), indent=1) + "\n"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the reproducers, the log, the pages and `report.json` into `folder`. The JSON is written last."""
        save_files(Path(folder), {**self.files, LOG_NAME: self.log, **self._pages(), "report.json": self.to_json()})

    def save_pages(self, folder: str | os.PathLike[str]) -> None:
        """Write only the HTML, Markdown and JUnit pages into `folder`."""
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
    """The reason why it has no report."""

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict if self.report else "incomplete"


@dataclass(frozen=True)
class Suite:
    """The results of the models that one suite file lists."""

    path: str
    entries: tuple[Entry, ...]

    @property
    def verdict(self) -> Verdict:
        verdicts = {entry.verdict for entry in self.entries}
        if "fail" in verdicts:
            return "fail"
        if verdicts == {"pass"}:
            return "pass"
        return "incomplete"

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.verdict]

    @property
    def headline(self) -> str:
        """A one-line summary: the number of models with each verdict."""
        counts = Counter(entry.verdict for entry in self.entries)
        words: dict[Verdict, str] = {"fail": "failed", "incomplete": "not fully checked", "pass": "passed"}
        parts = [f"{counted(counts[verdict], 'model')} {word}" for verdict, word in words.items() if counts[verdict]]
        return ", ".join(parts)

    def to_json(self) -> str:
        models = [_entry_as_json(entry) for entry in self.entries]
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
"""The words for each status in a headline, from worst to best."""


def _entry_as_json(entry: Entry) -> dict[str, Any]:
    checks = entry.report.checks if entry.report else ()
    statuses = {check.name: check.status for check in checks}
    return {
        "name": entry.name,
        "folder": entry.folder,
        "verdict": entry.verdict,
        "error": entry.error,
        "checks": statuses,
    }


def _without_nonfinite(value: Any) -> Any:
    """Replace each NaN and infinity, which JSON cannot hold, with None."""
    if isinstance(value, dict):
        return {key: _without_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nonfinite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
