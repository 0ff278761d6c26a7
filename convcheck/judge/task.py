"""Accuracy against class labels, for a check and for the reference on the same samples."""

from dataclasses import dataclass, field

import numpy as np

from convcheck.data.sample import Sample
from convcheck.errors import UsageError, listing
from convcheck.results import Change
from convcheck.tensors import Array, Tensors, is_float, show_shape

_CHANGES_LISTED = 100
_TOP = 5


@dataclass(frozen=True)
class Task:
    """Limits are shares of the labelled rows."""

    output: str | None = None
    max_accuracy_drop: float | None = None
    min_top1: float | None = None
    min_top5: float | None = None

    @property
    def has_limits(self) -> bool:
        return (self.max_accuracy_drop, self.min_top1, self.min_top5) != (None, None, None)


@dataclass
class Accuracy:
    task: Task
    rows: int = 0
    hits: dict[str, int] = field(default_factory=dict)
    changed: int = 0
    changes: list[Change] = field(default_factory=list)
    trouble: str = ""
    """Why labels that were given could not be used."""

    def take(self, sample: Sample, reference: Tensors, outputs: Tensors) -> None:
        if sample.labels is None:
            if self.task.has_limits:
                raise UsageError(
                    f"a limit on accuracy needs labels, and sample {sample.name} has none. Give labelled --data."
                )
            return
        try:
            name, labels = _scored_output(self.task, sample, reference)
        except UsageError as error:
            if self.task != Task():
                raise
            self.trouble = f"no accuracy was computed: {error}"
            return
        if name not in outputs or outputs[name].shape != reference[name].shape:
            return
        self.rows += len(labels)
        predictions = {}
        for prefix, array in (("reference_", reference[name]), ("", outputs[name])):
            predictions[prefix], ranks = _predict(array, labels)
            for top in (1, _TOP) if is_float(array.dtype) else (1,):
                key = f"{prefix}top{top}"
                self.hits[key] = self.hits.get(key, 0) + int((ranks < top).sum())
        moved = np.flatnonzero(predictions[""] != predictions["reference_"])
        self.changed += len(moved)
        self.changes += [
            Change(
                sample.name, int(row), int(labels[row]), int(predictions["reference_"][row]), int(predictions[""][row])
            )
            for row in moved[: _CHANGES_LISTED - len(self.changes)]
        ]

    @property
    def metrics(self) -> dict[str, float]:
        shares = {key: hits / self.rows for key, hits in sorted(self.hits.items(), key=lambda item: len(item[0]))}
        return {**shares, "labelled": self.rows, "changed": self.changed} if self.rows else {}

    def faults(self) -> list[str]:
        if not self.rows:
            return []
        task, metrics, faults = self.task, self.metrics, []
        drop = (self.hits["reference_top1"] - self.hits["top1"]) / self.rows
        if task.max_accuracy_drop is not None and drop > task.max_accuracy_drop:
            faults.append(
                f"top-1 accuracy drops from {metrics['reference_top1']:.2%} to {metrics['top1']:.2%}, "
                f"by more than the allowed {task.max_accuracy_drop:.2%}"
            )
        for top, least in ((1, task.min_top1), (_TOP, task.min_top5)):
            if least is not None and (share := metrics.get(f"top{top}", metrics["top1"])) < least:
                faults.append(f"top-{top} accuracy is {share:.2%}, below the limit of {least:.2%}")
        return faults


def _scored_output(task: Task, sample: Sample, reference: Tensors) -> tuple[str, Array]:
    """The output that the labels belong to, and the labels as a flat array of classes."""
    assert sample.labels is not None
    labels = sample.labels
    if labels.dtype.kind not in "fiub" or (labels % 1 != 0).any():
        raise UsageError(f"the labels of sample {sample.name} are not whole numbers. Give class indices.")
    for name in [task.output] if task.output else sorted(reference, key=lambda n: not is_float(reference[n].dtype)):
        scores = _as_rows(reference[name])
        is_one_hot = is_float(scores.dtype) and labels.shape[-1:] == scores.shape[1:] and np.isin(labels, (0, 1)).all()
        classes = (labels.argmax(-1) if is_one_hot and (labels.sum(-1) == 1).all() else labels).astype(np.int64).ravel()
        # A last batch that was filled up has more rows than labels.
        fits = len(classes) == len(scores) or len(classes) < len(scores) == len(reference[name])
        if fits and (not is_float(scores.dtype) or scores.shape[1] > 1):
            if is_float(scores.dtype) and (wrong := classes[(classes < 0) | (classes >= scores.shape[1])]).size:
                raise UsageError(
                    f"sample {sample.name} has the label {wrong[0]}, and output '{name}' has {scores.shape[1]} "
                    "classes. Count classes from 0."
                )
            return name, classes
    shapes = listing(f"'{name}' {show_shape(array.shape)}" for name, array in reference.items())
    raise UsageError(
        f"no output ({shapes}) holds class scores for labels of shape {show_shape(labels.shape)}. "
        "Give one label for each row."
    )


def _as_rows(array: Array) -> Array:
    """Scores as (rows, classes); predicted classes as (rows,)."""
    if not is_float(array.dtype):
        return array.ravel()
    while array.ndim > 2 and array.shape[-1] == 1:  # a classifier that ends in a pooling
        array = array[..., 0]
    return array.reshape(-1, array.shape[-1] if array.ndim and array.size else 1)


def _predict(array: Array, labels: Array) -> tuple[Array, Array]:
    """Each row's class, and how many classes come before its label. A row with NaN predicts nothing."""
    rows = _as_rows(array)[: len(labels)]
    if not is_float(rows.dtype):
        return rows, np.where(rows == labels, 0, _TOP)
    scores = rows.astype(np.float64)
    own = np.take_along_axis(scores, labels[:, None], 1)
    ranks = ((scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < labels[:, None]))).sum(1)
    broken = np.isnan(scores).any(1)
    return np.where(broken, -1, scores.argmax(1)), np.where(broken, _TOP, ranks)
