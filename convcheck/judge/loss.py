"""A check's loss against the reference over all samples, and the gates that the user has set for it."""

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np

from convcheck.errors import UsageError, listing
from convcheck.judge.measure import Differences
from convcheck.judge.task import Accuracy
from convcheck.results import Loss
from convcheck.tensors import Array, Tensors, is_float, show_shape

_LEAST_PROBABILITY = 1e-7
"""A probability that was rounded to 0 counts as this."""
_SUM_OF_PROBABILITIES = 1e-2


@dataclass(frozen=True)
class Gates:
    min_snr: float | None = None
    min_cosine: float | None = None
    min_agreement: float | None = None
    max_kl: float | None = None

    def __bool__(self) -> bool:
        return bool(self.as_arguments())

    @property
    def needs_classes(self) -> bool:
        return self.min_agreement is not None or self.max_kl is not None

    def as_arguments(self) -> dict[str, float]:
        return {name: limit for name, limit in dataclasses.asdict(self).items() if limit is not None}


@dataclass
class LossMeter:
    """`output` is the one that holds class scores, if the user has named it."""

    gates: Gates
    output: str | None = None
    differences: dict[str, Differences] = field(default_factory=dict)
    """For each floating-point output."""
    has_samples: bool = False
    rows: int = 0
    agreeing: int = 0
    divergence: float | None = None

    def add(self, reference: Tensors, outputs: Tensors) -> None:
        """Raise `UsageError` if a gate needs a kind of output that the model lacks."""
        self.has_samples = True
        name = self._class_output(reference)
        self._require_outputs(reference, name)
        comparable = {key for key, array in reference.items() if key in outputs and outputs[key].shape == array.shape}
        for key in (key for key in reference if key in comparable and is_float(reference[key].dtype)):
            self.differences[key] = Differences.of(outputs[key], reference[key]) + self.differences.get(
                key, Differences()
            )
        if name is not None and name in comparable and reference[name].size:
            self._add_classes(reference[name], outputs[name])

    def loss(self, accuracy: Accuracy) -> Loss:
        snrs = [snr for one in self.differences.values() if (snr := _snr_of(one)) is not None]
        cosines = [cosine for one in self.differences.values() if (cosine := _cosine_of(one)) is not None]
        drop, interval = accuracy.drop() or (None, None)
        kl = None if self.divergence is None else self.divergence / self.rows
        agreement = self.agreeing / self.rows if self.rows else None
        return Loss(min(snrs, default=None), min(cosines, default=None), agreement, kl, drop, interval)

    def faults(self) -> list[str]:
        """Describe each gate that is missed."""
        gates = self.gates
        faults = []
        for name, differences in self.differences.items():
            snr, cosine = _snr_of(differences), _cosine_of(differences)
            if gates.min_snr is not None and snr is not None and snr < gates.min_snr:
                faults.append(f"output '{name}' has an SNR of {snr:.1f} dB, below the gate of {gates.min_snr:g} dB")
            if gates.min_cosine is not None and cosine is not None and cosine < gates.min_cosine:
                faults.append(f"output '{name}' has a cosine of {cosine:.6f}, below the gate of {gates.min_cosine:g}")
        if self.rows and gates.min_agreement is not None and self.agreeing / self.rows < gates.min_agreement:
            rows = f"{self.agreeing:,} of {self.rows:,} rows"
            faults.append(f"the top class agrees in {rows}, below the gate of {100 * gates.min_agreement:g}%")
        if self.divergence is not None and gates.max_kl is not None and not self.divergence <= gates.max_kl * self.rows:
            faults.append(f"the KL divergence is {self.divergence / self.rows:.3g}, above the gate of {gates.max_kl:g}")
        return faults

    @property
    def has_measured_its_gates(self) -> bool:
        needs_floats = self.gates.min_snr is not None or self.gates.min_cosine is not None
        has_floats = any(one.count or one.nonfinite_mismatches for one in self.differences.values())
        return (has_floats or not needs_floats) and (self.rows > 0 or not self.gates.needs_classes)

    def _class_output(self, reference: Tensors) -> str | None:
        """Unless a gate or the user asks, only a matrix is taken for class scores."""
        if self.output in reference:
            return self.output
        floats = [name for name, array in reference.items() if is_float(array.dtype) and _classes(array).shape[1] > 1]
        matrices = [name for name in floats if reference[name].size == math.prod(reference[name].shape[:2])]
        whole = [name for name, array in reference.items() if array.dtype.kind in "iub"]
        if self.gates.needs_classes:
            return next(iter(matrices + floats + whole), None)
        return next(iter(matrices + ([] if floats else whole)), None)

    def _require_outputs(self, reference: Tensors, class_output: str | None) -> None:
        has_scores = class_output is not None and is_float(reference[class_output].dtype)
        has_floats = any(is_float(array.dtype) for array in reference.values())
        needs = {
            "min_snr": (has_floats, "floating-point numbers"),
            "min_cosine": (has_floats, "floating-point numbers"),
            "min_agreement": (class_output is not None, "classes or their scores"),
            "max_kl": (has_scores, "class scores"),
        }
        for gate in self.gates.as_arguments():
            is_there, what = needs[gate]
            if not is_there:
                shapes = listing(f"'{name}' {show_shape(array.shape)}" for name, array in reference.items())
                raise UsageError(f"no output ({shapes}) holds {what}. Leave --{gate.replace('_', '-')} out.")

    def _add_classes(self, reference: Array, got: Array) -> None:
        if not is_float(reference.dtype):
            self.rows += reference.size
            self.agreeing += int((got == reference).sum())
            return
        expected, scores = (_classes(array).astype(np.float64) for array in (reference, got))
        self.rows += len(expected)
        self.agreeing += int(((expected.argmax(1) == scores.argmax(1)) & ~np.isnan(scores).any(1)).sum())
        are_probabilities = bool((expected >= 0).all()) and np.allclose(expected.sum(1), 1, 0, _SUM_OF_PROBABILITIES)
        log_p, log_q = (_log_probabilities(rows, are_probabilities) for rows in (expected, scores))
        with np.errstate(invalid="ignore"):
            terms = np.where(np.isneginf(log_p), 0, np.exp(log_p) * (log_p - log_q))
        self.divergence = (self.divergence or 0.0) + max(float(terms.sum()), 0.0)


def _classes(scores: Array) -> Array:
    """Reshape scores to (rows, classes). Those of an image have their classes on the shorter of two axes."""
    while scores.ndim > 2 and scores.shape[-1] == 1:
        scores = scores[..., 0]
    if scores.ndim == 4 and scores.shape[1] < scores.shape[-1]:
        scores = np.moveaxis(scores, 1, -1)
    return scores.reshape(-1, scores.shape[-1]) if scores.ndim and scores.size else scores.reshape(-1, 1)


def _log_probabilities(rows: Array, are_probabilities: bool) -> Array:
    with np.errstate(invalid="ignore"):
        logits = np.log(np.maximum(rows, _LEAST_PROBABILITY)) if are_probabilities else rows
        shifted = logits - logits.max(1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def _snr_of(differences: Differences) -> float | None:
    if differences.nonfinite_mismatches or (differences.error_norm and not differences.reference_norm):
        return -math.inf
    return differences.snr_db


def _cosine_of(differences: Differences) -> float | None:
    if differences.nonfinite_mismatches or (differences.error_norm and differences.cosine is None):
        return 0.0
    return differences.cosine
