"""The judge for a quantized model of a float source. It asks three questions, and needs no tolerance.

Without its quantizers, is it the source? Does its runtime compute its graph? Do its scales suit the data?
"""

import contextlib

import numpy as np

from convcheck.data.sample import Sample
from convcheck.errors import CheckStopped, counted, listing
from convcheck.judge.case import Case
from convcheck.judge.error_model import ErrorModel
from convcheck.judge.judge import Judge
from convcheck.judge.measure import Differences
from convcheck.quantization.findings import BadScale, Tracing, Weighing, WrongKernel
from convcheck.quantization.model import QuantizedModel
from convcheck.quantization.simulation import relative_error
from convcheck.quantization.sketches import decibels
from convcheck.results import WARNING
from convcheck.tensors import Tensors

_ALWAYS_EXAMINED = 256
"""After so many samples, only one with a larger loss than all of those is run on the graph too."""
_MAX_KEPT = 32
_MAX_KEPT_BYTES = 256 << 20
_SAME_OUTPUTS = 1e-12
"""The power of an error that is too small for any quantizer to have flipped."""
_SUSPICIOUS_EXCESS = 1.1
_HARMFUL_EXCESS = 1.25
"""The power of the real error over that of the graph's own. This is 1 dB."""
_BITS_ON_GENERATED_INPUTS = 3.0
_LEAST_SNR_DB = 1.0
"""An output of all zeros has 0 dB."""


class QuantizedJudge(Judge):
    """`function` judges the restored graph against the reference, and `runtime` the real outputs against the graph."""

    def __init__(self, error_model: ErrorModel, model: QuantizedModel, function: Judge, runtime: Judge) -> None:
        super().__init__(error_model, measures_loss=True)
        self.model = model
        self.function = function
        self.runtime = runtime
        self.tracing = Tracing()
        self.weighing: Weighing | None = None
        self.why_unexamined = ""
        """Why its graph could not be studied."""
        self.kept: list[Case] = []
        """Samples from all over the dataset, on which the scales are judged."""
        self.wrong_kernels: list[WrongKernel] = []
        self.furthest: tuple[float, Sample] | None = None
        """The sample on which the real outputs are furthest from the graph's."""
        self._real_loss = 0.0
        self._graph_loss = 0.0
        self._why_unweighed = ""
        self._stride = 1
        self._examined = 0
        self._largest_loss = 0.0
        self._accident: str | None = None
        self._is_on_generated_inputs = False

    @property
    def accident(self) -> str | None:
        return self._accident or self.function.accident or self.runtime.accident

    @property
    def overflows(self) -> tuple[str, ...]:
        return ()

    @property
    def is_by_tolerance(self) -> bool:
        """Whether the user's tolerances decide for every output. What else is found is then only a warning."""
        return all(self.error_model.rules.tolerance_for(name) is not None for name in self.outputs)

    @property
    def has_bug(self) -> bool:
        return bool(self.tracing.faults or (self.function.failed and not self.why_unexamined))

    @property
    def is_miscomputed(self) -> bool:
        """The envelope has room for a wrong kernel. One that is proved wrong fails if it adds to the loss."""
        is_harmful = bool(self.wrong_kernels) and self._real_loss > _HARMFUL_EXCESS * self._graph_loss
        return is_harmful or bool(self.runtime.failed)

    @property
    def loses_too_much(self) -> bool:
        """Whether it misses a gate, a limit on accuracy or a tolerance."""
        is_beyond_tolerance = any("tolerance" in self.outputs[name].rules for name in self.failed)
        return is_beyond_tolerance or bool(super().faults())

    @property
    def bad_scales(self) -> tuple[BadScale, ...]:
        """Generated inputs are not what it was calibrated for, so they show only a gross fault."""
        if self.weighing is None or self.has_bug:
            return ()
        if not self._is_on_generated_inputs:
            return self.weighing.bad_scales
        scales = () if self.weighing.misfitting_inputs else self.weighing.bad_scales
        return tuple(scale for scale in scales if scale.bits_lost > _BITS_ON_GENERATED_INPUTS)

    def connections(self) -> list[object]:
        return [*super().connections(), self.model, *self.function.connections(), *self.runtime.connections()]

    def add_sample(self, case: Case, outputs: Tensors) -> None:
        super().add_sample(case, outputs)
        self._keep(case)
        there = {name: array for name, array in case.reference.items() if name in outputs}
        loss = relative_error(outputs, there)
        if self._examined >= _ALWAYS_EXAMINED and loss <= self._largest_loss:
            return
        self._examined += 1
        self._largest_loss = max(loss, self._largest_loss)
        for judge, own_case, got in self.questions(case, outputs):
            judge.add_sample(own_case, got)
            if judge is self.runtime:
                self._real_loss += loss
                self._graph_loss += relative_error(
                    own_case.reference, {name: there[name] for name in own_case.reference}
                )
                apart = relative_error(outputs, own_case.reference)
                self.furthest = max(self.furthest or (0.0, case.sample), (apart, case.sample), key=lambda pair: pair[0])

    def questions(self, case: Case, outputs: Tensors) -> list[tuple[Judge, Case, Tensors]]:
        inputs = case.sample.inputs
        try:
            tracing = self.model.trace(inputs, case.reference)
            restored, own = self.model.run(inputs, "restored"), self.model.run(inputs, "quantized")
        except CheckStopped as error:
            self._give_up(error)
            return [] if self.is_by_tolerance else [(self.function, case, outputs)]
        self.tracing = self.tracing if self.tracing.faults else tracing
        own = {name: own[name] for name in case.reference if name in own and name in outputs}
        asked = [(self.function, case, restored)]
        if relative_error(outputs, own) > _SAME_OUTPUTS and not self.is_by_tolerance:
            asked.append((self.runtime, Case(case.sample, own), outputs))
        return asked

    def finish(self) -> None:
        super().finish()
        self.function.finish()
        self.runtime.finish()
        self.follows_graph = False
        for name, result in self.outputs.items():
            if result.differences is not None and result.differences.nonfinite_mismatches:
                result.fail_as_a_whole(np.inf, "", 1)
            if self.error_model.rules.tolerance_for(name) is None and not self.why_unexamined:
                result.rules.add("envelope")
                self._adopt(name, self.runtime, "its runtime differs from its own graph")
                self._adopt(name, self.function, "without its quantizers, it differs from the source")
                result.doubt = self.function.outputs[name].doubt if name in self.function.outputs else ""

    def weigh(self, is_on_generated_inputs: bool) -> None:
        """Judge the scales, and rank the layers. Call it after `finish`."""
        self._is_on_generated_inputs = is_on_generated_inputs
        if self.kept and not self.why_unexamined:
            try:
                self.model.trace(self.kept[0].sample.inputs, self.kept[0].reference)  # A resumed run may not have.
                self.weighing = self.model.weigh([case.sample.inputs for case in self.kept])
            except CheckStopped as error:
                self._why_unweighed = str(error)
        is_suspect = self.runtime.failed or self._real_loss > _SUSPICIOUS_EXCESS * self._graph_loss
        if is_suspect and self.furthest is not None and not self.has_bug:
            with contextlib.suppress(CheckStopped):
                self.wrong_kernels = self.model.wrong_kernels(self.furthest[1].inputs)

    def faults(self) -> list[str]:
        own = [] if self.is_by_tolerance else self._wrong_constants()
        if self.is_miscomputed and not self.runtime.failed:
            own.append(self._describe_kernels())
        return [*own, *([] if self._has_limits else self._miscalibration()), *super().faults()]

    def why_inconclusive(self) -> str | None:
        if self.is_by_tolerance:
            return super().why_inconclusive()
        if self.why_unexamined and self.function.failed:
            return (
                f"it is quantized, and its rounding cannot be told from a bug: {self.why_unexamined}. "
                "Give it as an ONNX or TFLite file, or judge it by --atol"
            )
        if self._why_unweighed:
            return f"its scales could not be judged: {self._why_unweighed}"
        snr_db = None if self.loss is None else self.loss.snr_db
        if snr_db is not None and snr_db < _LEAST_SNR_DB and not self._has_limits and not self._inputs_misfit:
            return f"no bug was found, but its rounding is as large as its outputs: {self.loss}. Use more bits"
        return super().why_inconclusive()

    def success(self) -> str:
        return f"loses only by quantization, on {counted(self.samples, 'sample')}: {self.loss}"

    def notes(self) -> list[str]:
        notes = []
        if self.is_by_tolerance:
            bugs = self._wrong_constants()
            if self.function.failed and not self.why_unexamined:
                bugs.append("without its quantizers, it differs from the source")
            notes += [f"{WARNING}{bug}. Leave the tolerance out to judge that" for bug in bugs]
        if self._has_limits:
            notes += [f"{WARNING}{fault}" for fault in self._miscalibration()]
        if self.wrong_kernels and not self.is_miscomputed:
            cause = self.wrong_kernels[0].cause
            notes.append(f"{WARNING}{self._describe_kernels()}" + (f". The cause is that {cause}" if cause else ""))
        if self.why_unexamined:
            return notes
        if not self.has_bug and self.function.samples:
            notes.append("without its quantizers, and with each weight unrounded, it is the source")
        if (untraced := self.tracing.untraced) and not self.has_bug:
            notes.append(
                f"the source has the weights of {listing(untraced, 3)} only in another form, "
                "so a fault within their rounding would not show"
            )
        if self.tracing.adjusted:
            layers = counted(self.tracing.adjusted, "layer")
            notes.append(
                f"its quantizer has moved weights or biases of {layers} beyond half a step, and loses less for it"
            )
        if self._examined < self.samples:
            notes.append(f"its graph ran on {self._examined:,} samples: the first ones, and those that lost the most")
        return notes + self._notes_on_generated_inputs()

    def _judge_values(self, case: Case, outputs: Tensors) -> None:
        rules = self.error_model.rules
        if tolerated := {name: got for name, got in outputs.items() if rules.tolerance_for(name) is not None}:
            super()._judge_values(case, tolerated)

    def _resized_by_rounding(self, case: Case, outputs: Tensors) -> set[str]:
        """Quantizers may change the number of detections. `runtime` holds the outputs to the graph's shapes."""
        resized = {name for name, got in outputs.items() if got.shape != case.reference.get(name, got).shape}
        if not resized or any(self.error_model.rules.tolerance_for(name) is not None for name in resized):
            return set()
        try:
            self.model.trace(case.sample.inputs, case.reference)
            restored = self.model.run(case.sample.inputs, "restored")
        except CheckStopped:
            return set()
        return {name for name in resized if restored[name].shape == case.reference[name].shape}

    @property
    def _has_limits(self) -> bool:
        """Whether the user has said how much loss is acceptable."""
        rules = self.error_model.rules
        return self.is_by_tolerance or bool(rules.gates) or rules.task.has_limits

    @property
    def _inputs_misfit(self) -> bool:
        return self._is_on_generated_inputs and self.weighing is not None and bool(self.weighing.misfitting_inputs)

    def _keep(self, case: Case) -> None:
        if (self.samples - 1) % self._stride == 0:
            self.kept.append(Case(case.sample, case.reference))
        size = sum(array.nbytes for array in (*case.sample.inputs.values(), *case.reference.values()))
        if len(self.kept) > max(min(_MAX_KEPT, _MAX_KEPT_BYTES // max(size, 1)), 1):
            self.kept = self.kept[::2]
            self._stride *= 2

    def _give_up(self, error: CheckStopped) -> None:
        self.why_unexamined = self.why_unexamined or str(error)
        if error.is_accident:
            self._accident = self._accident or str(error)

    def _adopt(self, name: str, judge: Judge, fault: str) -> None:
        """Give an output the z and the failure that one of the questions has found."""
        found, result = judge.outputs.get(name), self.outputs[name]
        if found is not None and found.failed_samples:
            size = (found.differences or Differences()).max_abs
            result.fail_as_a_whole(found.z, "", found.failed_samples)
            result.cause = f"{fault}: it {found.shape_mismatch}" if found.shape_mismatch else f"{fault} by {size:.3g}"
            self.worst = judge.worst or self.worst
        elif found is not None:
            result.z = max(result.z, found.z)

    def _wrong_constants(self) -> list[str]:
        layers = [str(fault.layer) for fault in self.tracing.faults]
        return [f"rounding does not explain the constants of {listing(layers, 3)}"] if layers else []

    def _describe_kernels(self) -> str:
        layers = listing((str(kernel.layer) for kernel in self.wrong_kernels), 3)
        cost = decibels(self._real_loss, self._graph_loss) or 0.0
        return f"its runtime computes {layers} wrongly, which costs {cost:.1f} dB"

    def _miscalibration(self) -> list[str]:
        if self.weighing is None or not self.bad_scales:
            return []
        layers = listing(dict.fromkeys(str(scale.layer) for scale in self.bad_scales), 3)
        return [f"it is badly calibrated at {layers}: better scales would gain {self.weighing.gain_db:.1f} dB"]

    def _notes_on_generated_inputs(self) -> list[str]:
        if self.weighing is not None and self._inputs_misfit:
            return [
                f"{WARNING}its calibration was not judged, and its loss is not that on your data. On the generated "
                f"inputs, {self.weighing.misfitting_inputs[0].partition('. ')[0]}. Pass --data"
            ]
        if self._is_on_generated_inputs:
            return ["generated inputs show only a gross fault of calibration, and not the loss on your data"]
        return []
