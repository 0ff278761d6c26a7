"""The judge for a port that has a graph. It also asks whether that graph is the same function as the source's.

Both graphs are evaluated in float64, so only the rounding of their constants is left to tell them apart. That shows a
fault which long sums, half precision or quantization would hide in the real outputs.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from convcheck.data.sample import Sample
from convcheck.envelopes.allowance import LIMIT, Allowance, difference, finite_size
from convcheck.envelopes.envelope import Envelope, MakeEnvelope, NoEnvelope
from convcheck.envelopes.matching import in_order_of
from convcheck.errors import counted
from convcheck.graph.half_weights import shared_digests
from convcheck.judge.case import Allowances, Case
from convcheck.judge.error_model import MIN_MEASURED, ErrorModel, matches_roughly
from convcheck.judge.judge import Judge
from convcheck.judge.refining import Widening
from convcheck.judge.rules import Rules
from convcheck.judge.sensitivity import row_rms
from convcheck.tensors import Array, Tensors, is_float

_SAME = 2.0**-23
"""The relative difference up to which two float64 results need no envelope."""
_BEYOND_MORE_RUNS = 8 * LIMIT


class PortJudge(Judge):
    """`port_envelope` computes the envelopes of the port's graph, with the source's inputs, names and layout.

    `may_hide_overflow` tells whether the port's runtime may compute in a wider type than its graph says.
    """

    def __init__(
        self,
        error_model: ErrorModel,
        widenings: Sequence[Widening],
        port_envelope: MakeEnvelope,
        may_hide_overflow: Callable[[], bool],
        known_to_fail: bool = False,
    ) -> None:
        super().__init__(error_model, widenings, known_to_fail)
        rules = Rules(row_axes=error_model.rules.row_axes)
        self._port = ErrorModel(port_envelope, rules, error_model.precision)
        self._may_hide_overflow = may_hide_overflow
        # The source's constants are rounded to the port's precision, and all else is as exact as float32.
        exact = ErrorModel(error_model.make_envelope, rules, "fp32", rounding="constants")
        self._functions = Judge(exact, [_OwnConstants(self._port)])
        self._asked = 0
        self._compared = 0
        self._why_not_compared = ""
        self._has_hidden_overflow = False
        self._has_explained_failure = False
        self._runtime_is_at_fault = False

    @property
    def overflows(self) -> tuple[str, ...]:
        return self._port.stats.overflows if self._port.stats.measured else super().overflows

    @property
    def overflow_fails(self) -> bool:
        return self._has_hidden_overflow

    @property
    def overflowed_on(self) -> Sample | None:
        return self._port.stats.overflowed_on if self._has_hidden_overflow else None

    @property
    def accident(self) -> str | None:
        return super().accident or self._port.stats.accident or self._functions.accident

    def connections(self) -> list[object]:
        return [*super().connections(), self._port, self._may_hide_overflow, *self._functions.connections()]

    def notes(self) -> list[str]:
        if self._runtime_is_at_fault:
            return ["the port's graph matches the reference in float64, so the fault is in how the port is run"]
        if self._compared and not self.failed:
            return [f"in float64, the port's graph is the same function on {counted(self._compared, 'sample')}"]
        if self._why_not_compared and not self.failed:
            return [f"only its outputs were judged, and not its graph: {self._why_not_compared}"]
        return []

    def finish(self) -> None:
        super().finish()
        self._functions.finish()
        for name in self._functions.failed:
            found = self._functions.outputs[name]
            assert found.differences is not None
            if not self.outputs[name].failed_samples:
                cause = f"in float64, its graph differs from the source's by up to {found.differences.max_abs:.3g}"
                self.outputs[name].fail_as_a_whole(found.z, cause, found.failed_samples)
                self.follows_graph = False
        self.worst = self.worst or self._functions.worst

    def _look_for_overflow(self, case: Case) -> None:
        is_needed = self.error_model.precision == "fp16" and not self.error_model.stats.tolerances_only
        if is_needed and not self._has_hidden_overflow and self._may_hide_overflow():
            self._plain_run(case)
            self._has_hidden_overflow = bool(self._port.stats.overflows)

    def _plain_run(self, case: Case) -> Envelope | NoEnvelope:
        plain = self._port.envelope(case.sample.inputs, "plain")
        if isinstance(plain, Envelope):
            self._port.stats.measured += 1
            if not self._port.stats.overflows and self._overflow_changes_outputs(case, plain):
                self._port.record_overflows(case, plain)
        return plain

    def _overflow_changes_outputs(self, case: Case, plain: Envelope) -> bool:
        """An overflow that only makes a mask infinite does not."""
        if not plain.overflows:
            return False
        overflowing = self._port.envelope(case.sample.inputs, "plain", "overflowing")
        return isinstance(overflowing, Envelope) and not all(
            matches_roughly(overflowing.centre[name], exact, "fp16") for name, exact in plain.centre.items()
        )

    def _after_envelope(self, case: Case, outputs: Tensors, allowances: Allowances) -> None:
        differing = {
            name: got
            for name, got in outputs.items()
            if allowances[name].rule == "envelope" and not np.array_equal(got, case.reference[name])
        }
        if not differing or self._asked == MIN_MEASURED or self._has_explained_failure:
            return
        self._asked += 1
        self._has_explained_failure = bool(self.failed)
        plain = self._plain_run(case)
        if isinstance(plain, NoEnvelope):
            self._why_not_compared = plain.reason
            return
        results = in_order_of(case.reference, plain.centre, self.error_model.rules.row_axes)
        faithful = {}
        for name, got in differing.items():
            result = results.get(name)
            if result is None or result.shape != got.shape:
                continue
            if allowances[name].worst(got, result) <= LIMIT:
                faithful[name] = got
            elif self.outputs[name].failed_samples:
                self._runtime_is_at_fault |= allowances[name].overall(result, case.reference[name]) <= LIMIT
        if not faithful:
            self._why_not_compared = "its translation does not give its outputs"
        elif not self.failed:
            self._compare_functions(case, faithful, plain)

    def _compare_functions(self, case: Case, outputs: Tensors, plain: Envelope) -> None:
        """Compare the two graphs, in the outputs that the port's graph is known to stand for."""
        inputs = case.sample.inputs
        if plain.half_weights and not self._compared:
            self._share_weights(inputs, plain)
        ours = self._functions.error_model.envelope(inputs, "plain")
        is_plain = not (plain.kinds.quantized or plain.kinds.rounds_by_hand or plain.half_weights)
        theirs = plain if is_plain else self._port.envelope(inputs, "plain", "constants")
        if isinstance(ours, NoEnvelope) or isinstance(theirs, NoEnvelope):
            self._why_not_compared = next(run.reason for run in (ours, theirs) if isinstance(run, NoEnvelope))
            return
        results = in_order_of(ours.centre, theirs.centre, self.error_model.rules.row_axes)
        expected = {}
        got = {}
        for name, output in outputs.items():
            source, port = ours.centre[name], results[name]
            if is_float(source.dtype) and is_float(port.dtype) and source.shape == port.shape == output.shape:
                port = _where_it_shows(port, source, difference(output, case.reference[name]))
                if (np.abs(difference(port, source)) > _SAME * finite_size(source)).any():
                    with np.errstate(over="ignore"):
                        expected[name], got[name] = source.astype(np.float32), port.astype(np.float32)
        self._compared += 1
        if got:
            self._functions.add_sample(Case(case.sample, expected), got)

    def _share_weights(self, inputs: Tensors, port: Envelope) -> None:
        """Find the weights that the port has only rounded. Both graphs take those rounded, so they hide no fault."""
        source = self._functions.error_model.envelope(inputs, "plain")
        if isinstance(source, Envelope):
            shared = shared_digests(source.half_weights, port.half_weights)
            self._functions.error_model.stats.shared_weights = self._port.stats.shared_weights = shared


def _where_it_shows(port: Array, source: Array, real_error: Array) -> Array:
    """Keep the port's float64 result only in the rows where its real outputs are at least half as far off.

    Elsewhere float64 does not describe the port. That is so in a row that a mask hides wholly.
    """
    apart = difference(port, source)
    shows = (row_rms(real_error) >= row_rms(apart) / 2) & (apart != 0)
    return np.where(shows, port, source)


@dataclasses.dataclass(frozen=True)
class _OwnConstants:
    """Widens by the rounding of the port's own constants, which may be others: folded, transformed or quantized."""

    port: ErrorModel

    def __call__(self, case: Case, outputs: Tensors, allowances: Allowances) -> Allowances:
        wider: Allowances = {}
        for effort in ("quick", "thorough"):
            own = self.port.envelope(case.sample.inputs, effort, "constants")
            if isinstance(own, NoEnvelope):
                break
            wider = {name: _at_least(allowances[name], own, name) for name in outputs}
            if all(wider[name].worst(got, case.reference[name]) > _BEYOND_MORE_RUNS for name, got in outputs.items()):
                break
        return wider


def _at_least(allowance: Allowance, own: Envelope, name: str) -> Allowance:
    noise = allowance.noise and allowance.noise.with_runs(own.deviations.get(name, ()))
    return dataclasses.replace(allowance, unit=np.maximum(allowance.unit, own.spread[name]), noise=noise)
