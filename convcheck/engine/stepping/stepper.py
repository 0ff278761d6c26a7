"""Running a sequence on the source and on a check, each with its own state, and judging every step."""

import copy
import dataclasses
import functools
from dataclasses import dataclass

from convcheck.data.sample import Sample
from convcheck.engine.candidate import Candidate
from convcheck.engine.envelopes import Envelopes
from convcheck.engine.stepping.judge import StepJudge
from convcheck.engine.stepping.sequences import Opening
from convcheck.errors import CheckStopped, Crashed, Failed, Unsupported, UsageError
from convcheck.judge.case import Case
from convcheck.judge.error_model import ErrorModel, matches_roughly
from convcheck.judge.judge import Judge
from convcheck.judge.rules import Rules
from convcheck.judge.task import Task
from convcheck.judge.widening import widenings_for
from convcheck.sources.opening import OpenModel
from convcheck.state import Call, State
from convcheck.tensors import Tensors


@dataclass(frozen=True)
class Sequence:
    name: str
    calls: list[Tensors]
    references: list[Tensors]


class Stepper:
    """It is only for the thread that entered the pool."""

    def __init__(self, model: OpenModel, rules: Rules, envelopes: Envelopes) -> None:
        self._model = model
        self._rules = rules
        self._envelopes = envelopes

    @functools.cached_property
    def source_state(self) -> State | None:
        try:
            return self._model.source.state(self._model.first.inputs)
        except CheckStopped as error:
            self._model.source.restart_if_dead()
            return State(obstacle=f"its state could not be read: {error}")

    def new_judge(self, candidate: Candidate) -> StepJudge:
        """Make a judge for the calls after the first. Those have no labels, and other sizes than a mask."""
        state = self.source_state or State()
        rules = dataclasses.replace(self._rules, task=Task(output=state.scores), mask_by=None)
        plan = candidate.plan if candidate.plan and candidate.plan.nodes("float32") else None
        translations = self._model.translations
        envelope = functools.partial(self._envelopes.of_call, translations, candidate.precision, plan, state)
        error_model = ErrorModel(envelope, rules, candidate.precision, label="later calls")
        return StepJudge(error_model, widenings_for(error_model, None), measures_loss=state.scores is not None)

    def sequence(self, opening: Opening) -> Sequence:
        """Run the source. Raise `Unsupported` if it cannot be stepped, or refuses these calls."""
        state = self.source_state or State()
        if state.obstacle:
            raise Unsupported(state.obstacle)
        if self._model.reference.is_stored:
            raise Unsupported("the stored outputs are those of single calls")
        try:
            calls, outputs = self._model.source.decode(state, [opening.first, *opening.frames], opening.calls)
        except (CheckStopped, UsageError) as error:
            self._model.source.restart_if_dead()
            raise Unsupported(f"the source refuses it: {error}") from error
        references = [self._rules.judged(one) for one in outputs]
        if not any(references):
            raise Unsupported("only its state is judged")
        return Sequence(opening.name, calls, references)

    def judge(self, judge: StepJudge, candidate: Candidate, sequence: Sequence, is_probe: bool = False) -> None:
        """Judge each later call, up to the first that fails. A probe gets an envelope only where it looks wrong.

        Raise `Unsupported` if the check cannot be stepped.
        """
        history = copy.deepcopy(candidate.history)
        state = self.source_state or State()
        step = -1
        try:
            for step, outputs in enumerate(
                candidate.run_calls(self._model, state, sequence.calls, sequence.references)
            ):
                case = _case(sequence, step)
                if step and is_probe and _looks_right(judge, case, outputs):
                    judge.add_unjudged(case, outputs)
                elif step:
                    judge.add_sample(case, outputs)
                if judge.failed:
                    break
        except (Crashed, Failed) as error:
            if error.is_accident or step < 0:
                raise Unsupported(str(error)).as_accident(error.is_accident) from error
            judge.record_error(f"step {step + 1} of {sequence.name}", error)
        finally:
            # The report's latency, shapes and notes are those of the samples.
            candidate.history.timings, candidate.history.shapes = history.timings, history.shapes
            candidate.history.info = dataclasses.replace(history.info, fault=candidate.history.info.fault)

    def with_reference_state(self, candidate: Candidate, sample: Sample | None) -> Sample | None:
        """Make a later call a sample of its own, with the source's state. Return None if the check cannot take that."""
        state = self.source_state
        if sample is None or state is None or not isinstance(sample.inputs, Call):
            return None
        if not state.has_graph_after(sample.inputs.earlier[0]) or not candidate.takes_state(self._model, state):
            return None
        carried = state.initial
        model = self._model
        try:
            for earlier in sample.inputs.earlier:
                carried = state.carried(model.source.run(earlier | carried))
            inputs = sample.inputs | carried
            candidate.task(model.pool, model.translations, inputs, model.source.run(inputs))()
        except CheckStopped:
            model.source.restart_if_dead()
            return None
        return dataclasses.replace(sample, inputs=inputs)


def _case(sequence: Sequence, step: int) -> Case:
    inputs = Call.after(sequence.calls[:step], sequence.calls[step])
    return Case(Sample(inputs, f"step {step} of {sequence.name}"), sequence.references[step])


def _looks_right(judge: Judge, case: Case, outputs: Tensors) -> bool:
    model = judge.error_model
    if model.rules.tolerance is not None or model.rules.output_tolerances:
        return False
    return all(
        name in outputs
        and outputs[name].dtype == array.dtype
        and matches_roughly(outputs[name], array, model.precision)
        for name, array in case.reference.items()
    )
