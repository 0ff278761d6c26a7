"""Top-1 and top-5 accuracy against class labels, for a check and for the reference on the same samples."""

import math
from dataclasses import dataclass, field

import numpy as np

from convcheck.data.sample import Sample
from convcheck.errors import UsageError, listing
from convcheck.results import Change
from convcheck.tensors import Array, Tensors, is_float, show_shape

_MAX_CHANGES_LISTED = 100
_TOP_K = 5
_DEVIATIONS_FOR_95_PERCENT = 1.96


@dataclass(frozen=True)
class Task:
    """The user's settings for accuracy. Each limit is a share of the labelled rows, from 0 to 1."""

    output: str | None = None
    """The output that holds the class scores. By default it is the first whose shape fits the labels."""
    max_accuracy_drop: float | None = None
    min_top1: float | None = None
    min_top5: float | None = None

    @property
    def has_limits(self) -> bool:
        return any(limit is not None for limit in (self.max_accuracy_drop, self.min_top1, self.min_top5))


@dataclass
class Accuracy:
    """The running accuracy of one check and of the reference."""

    task: Task
    rows: int = 0
    """The number of labelled rows so far."""
    hits: dict[str, int] = field(default_factory=dict)
    """The number of correct rows, under `top1`, `top5`, `reference_top1` and `reference_top5`."""
    changed: int = 0
    """The number of rows whose predicted class is not the reference's. `changes` lists the first of them."""
    changes: list[Change] = field(default_factory=list)
    lost: int = 0
    """The number of rows that only the reference gets right."""
    note: str = ""
    """A note for the report on why the given labels could not be used."""

    def add(self, sample: Sample, reference: Tensors, outputs: Tensors) -> None:
        """Count the predictions on one sample."""
        if sample.labels is None:
            if self.task.has_limits:
                raise UsageError(
                    f"a limit on accuracy needs labels, and sample {sample.name} has none. Give labelled --data."
                )
            return
        try:
            name, labels = _find_scores_output(self.task, sample, reference)
        except UsageError as error:
            if self.task != Task():  # The user asked for accuracy.
                raise
            self.note = f"no accuracy was computed: {error}"
            return
        if name not in outputs or outputs[name].shape != reference[name].shape:
            return
        self.rows += len(labels)
        expected = self._count_hits("reference_", reference[name], labels)
        got = self._count_hits("", outputs[name], labels)
        self.lost += int(((expected == labels) & (got != labels)).sum())
        changed_rows = np.flatnonzero(got != expected)
        self.changed += len(changed_rows)
        for row in changed_rows[: _MAX_CHANGES_LISTED - len(self.changes)]:
            self.changes.append(Change(sample.name, int(row), int(labels[row]), int(expected[row]), int(got[row])))

    def _count_hits(self, prefix: str, output: Array, labels: Array) -> Array:
        """Add an output's correct rows to `hits`, under keys that start with `prefix`. Return its predicted classes."""
        predictions, ranks = _predict(output, labels)
        tops = (1, _TOP_K) if is_float(output.dtype) else (1,)
        for top in tops:
            key = f"{prefix}top{top}"
            self.hits[key] = self.hits.get(key, 0) + int((ranks < top).sum())
        return predictions

    @property
    def metrics(self) -> dict[str, float]:
        """The figures for `Check.metrics`: the check's accuracy, then the reference's, then the counts of rows."""
        if not self.rows:
            return {}
        shares = {key: self.hits[key] / self.rows for key in sorted(self.hits, key=len)}
        return {**shares, "labelled": self.rows, "changed": self.changed}

    def drop(self) -> tuple[float, tuple[float, float]] | None:
        """Give the drop of top-1 accuracy, and Agresti and Min's 95% confidence interval for paired rows."""
        if not self.rows:
            return None
        net = self.hits["reference_top1"] - self.hits["top1"]
        gained = self.lost - net
        rows = self.rows + 2
        margin = _DEVIATIONS_FOR_95_PERCENT * math.sqrt(self.lost + gained + 1 - net**2 / rows) / rows
        return net / self.rows, (max(net / rows - margin, -1.0), min(net / rows + margin, 1.0))

    def faults(self) -> list[str]:
        """Describe each limit on accuracy that the check misses."""
        if not self.rows:
            return []
        task = self.task
        metrics = self.metrics
        faults = []
        drop = (self.hits["reference_top1"] - self.hits["top1"]) / self.rows
        if task.max_accuracy_drop is not None and drop > task.max_accuracy_drop:
            faults.append(
                f"top-1 accuracy drops from {metrics['reference_top1']:.2%} to {metrics['top1']:.2%}, "
                f"by more than the allowed {task.max_accuracy_drop:.2%}"
            )
        for top, minimum in ((1, task.min_top1), (_TOP_K, task.min_top5)):
            accuracy = metrics.get(f"top{top}", metrics["top1"])  # An output of class indices has no top-5.
            if minimum is not None and accuracy < minimum:
                faults.append(f"top-{top} accuracy is {accuracy:.2%}, below the limit of {minimum:.2%}")
        return faults


def _find_scores_output(task: Task, sample: Sample, reference: Tensors) -> tuple[str, Array]:
    """Find the output that the labels belong to. Return its name, and the labels as a flat array of class indices."""
    assert sample.labels is not None
    labels = sample.labels
    if labels.dtype.kind not in "fiub" or (labels % 1 != 0).any():
        raise UsageError(f"the labels of sample {sample.name} are not whole numbers. Give class indices.")
    floats_first = sorted(reference, key=lambda name: not is_float(reference[name].dtype))
    candidates = [task.output] if task.output else floats_first
    for name in candidates:
        rows = _as_rows(reference[name])
        classes = _class_indices(labels, rows)
        # A last batch that was padded has more rows than labels.
        fits = len(classes) == len(rows) or len(classes) < len(rows) == len(reference[name])
        if not fits:
            continue
        if not is_float(rows.dtype):
            return name, classes
        class_count = rows.shape[1]
        if class_count <= 1:
            continue
        out_of_range = classes[(classes < 0) | (classes >= class_count)]
        if out_of_range.size:
            raise UsageError(
                f"sample {sample.name} has the label {out_of_range[0]}, and output '{name}' has {class_count} "
                "classes. Count classes from 0."
            )
        return name, classes
    shapes = listing(f"'{name}' {show_shape(array.shape)}" for name, array in reference.items())
    raise UsageError(
        f"no output ({shapes}) holds class scores for labels of shape {show_shape(labels.shape)}. "
        "Give one label for each row."
    )


def _class_indices(labels: Array, rows: Array) -> Array:
    """Flatten labels to class indices. Decode them if they are one-hot over the classes of `rows`."""
    is_one_hot = (
        is_float(rows.dtype)
        and labels.shape[-1:] == rows.shape[1:]
        and np.isin(labels, (0, 1)).all()
        and (labels.sum(-1) == 1).all()
    )
    classes: Array = labels.argmax(-1) if is_one_hot else labels
    return classes.astype(np.int64).ravel()


def _as_rows(output: Array) -> Array:
    """Reshape an output of scores to (rows, classes), or one of predicted classes to (rows,)."""
    if not is_float(output.dtype):
        return output.ravel()
    while output.ndim > 2 and output.shape[-1] == 1:  # A classifier that ends in a pooling gives (N, C, 1, 1).
        output = output[..., 0]
    class_count = output.shape[-1] if output.ndim and output.size else 1
    return output.reshape(-1, class_count)


def _predict(output: Array, labels: Array) -> tuple[Array, Array]:
    """Return each row's predicted class, and the rank of its label, from 0. A row with a NaN predicts nothing."""
    rows = _as_rows(output)[: len(labels)]
    if not is_float(rows.dtype):
        return rows, np.where(rows == labels, 0, _TOP_K)
    scores = rows.astype(np.float64)
    label_scores = np.take_along_axis(scores, labels[:, None], 1)
    # Among equal scores the lower class comes first, as in argmax.
    wins_the_tie = (scores == label_scores) & (np.arange(scores.shape[1]) < labels[:, None])
    ranks = ((scores > label_scores) | wins_the_tie).sum(1)
    has_nan = np.isnan(scores).any(1)
    return np.where(has_nan, -1, scores.argmax(1)), np.where(has_nan, _TOP_K, ranks)
