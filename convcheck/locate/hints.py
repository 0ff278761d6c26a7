"""Looking for a port's mistakes in each way that the port allows, and making culprits of them."""

import contextlib
import itertools
from collections.abc import Callable
from typing import TypeVar

from convcheck.data.sample import Sample
from convcheck.diagnose.branches import Paths, frozen_branch
from convcheck.diagnose.diagnosis import Diagnoser, Diagnosis, Side
from convcheck.diagnose.ends import suspects_at_the_ends
from convcheck.diagnose.mistakes import Mistake
from convcheck.diagnose.network import Outlet
from convcheck.engine.ports import PortCandidate
from convcheck.engine.quantized import StudyClient
from convcheck.errors import CheckStopped, UsageError, counted, listing
from convcheck.graph import decisions
from convcheck.graph.model import all_nodes
from convcheck.graph.origin import Origin
from convcheck.judge.case import Case
from convcheck.judge.error_model import matches_roughly
from convcheck.judge.rules import Rules
from convcheck.locate.runner import SubgraphRunner
from convcheck.results import Culprit
from convcheck.sources.opening import OpenModel
from convcheck.tensors import Tensors
from convcheck.workers.worker import Timeout

_T = TypeVar("_T")

_OTHER_SAMPLES = 8
_PLACES_NAMED = 3
_TOLERANCES_AT_THE_ENDS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
_PROOFS = {
    "port": "Proved: with that changed in the port's graph, it gave the source's values",
    "source": "Proved: with the same mistake in the source's graph, that gave the port's values",
    "ends": "Proved: with that allowed for, the two gave the same outputs",
}


class MistakeFinder:
    """For one port on one failing sample."""

    def __init__(
        self, model: OpenModel, candidate: PortCandidate, inputs: Tensors, runner: SubgraphRunner, rules: Rules
    ) -> None:
        self._rules = rules
        self._model = model
        self._candidate = candidate
        self._inputs = inputs
        self._runner = runner
        self._port, self._pairing = candidate.running(model.pool, inputs)

    def frozen_branch(self) -> Mistake | None:
        port_graph = self._candidate.translation(self._model, self._inputs)
        if port_graph is not None and any(node.op_type == "If" for node in all_nodes(port_graph.graph)):
            return None
        source, dataset = self._model.source, self._model.dataset
        paths = Paths(
            lambda inputs: self._tried(lambda: source.lines_run(inputs)),
            lambda inputs: self._tried(lambda: self._port.lines_run(self._pairing.feed(inputs))),
            self._agree,
        )
        samples = dataset.samples() if dataset.repeatable else [self._model.first]
        others = (sample.inputs for sample in itertools.islice(samples, _OTHER_SAMPLES))
        return frozen_branch(paths, self._inputs, (inputs for inputs in others if inputs.keys() == self._inputs.keys()))

    def in_its_graph(self) -> Diagnosis:
        """Hold the port's graph against the source's. Rounding to integers would look like a mistake in each layer."""
        model, fed = self._model, self._pairing.feed(self._inputs)
        if self._candidate.translation(model, self._inputs) is None:
            return Diagnosis()
        try:
            ours = model.translations.by_layers(self._inputs, self._runner.new_path(".onnx"))
            theirs = self._candidate.own_translations(model).by_layers(fed, self._runner.new_path(".onnx"))
            if (
                ours is None
                or theirs is None
                or any(decisions.outputs_after_quantizers(t.graph) for t in (ours, theirs))
            ):
                return Diagnosis()
            reference = model.source.run(self._inputs)
            got = self._pairing.run(self._port.run, self._inputs, reference)
            moves = {name: (axis, source_axis) for name, axis, source_axis in self._pairing.channel_moves}
            names = {name: self._pairing.output_names[name] for name in self._rules.judged(got)}
            source = Side(ours.path, self._inputs, reference, {name: Outlet(name) for name in names})
            outlets = {name: Outlet(own, moves.get(own)) for name, own in names.items()}
            port = Side(theirs.path, self._pairing.feed(self._inputs, rounds=False), got, outlets)
        except CheckStopped:
            return Diagnosis()
        return self._diagnose(source, port)

    def without_its_quantizers(self, study: StudyClient) -> Diagnosis:
        """Hold a quantized port's restored graph against the source's."""
        ours = self._model.translations.by_layers(self._inputs, self._runner.new_path(".onnx"))
        if ours is None:
            return Diagnosis()
        got = study.run(self._inputs, "restored")
        outlets = {name: Outlet(name) for name in got}
        source = Side(ours.path, self._inputs, self._model.source.run(self._inputs), outlets)
        port = Side(study.file(self._inputs, "restored"), self._inputs, got, outlets, was_quantized=True)
        return self._diagnose(source, port)

    def _diagnose(self, source: Side, port: Side) -> Diagnosis:
        pool = self._model.pool
        worker = pool.spawn("diagnosis", Diagnoser)
        seconds = self._runner.seconds_left
        timeout = Timeout(seconds + pool.start_timeout, "comparing the two graphs")
        try:
            return worker.call(timeout, Diagnoser.diagnose, source, port, self._runner.new_path(".tensors"), seconds)
        except CheckStopped:  # The other searches do not need both graphs.
            return Diagnosis()
        finally:
            worker.process.kill()

    def at_its_ends(self) -> list[Mistake]:
        tolerance = _TOLERANCES_AT_THE_ENDS[self._candidate.precision]
        return suspects_at_the_ends(self._run_source, self._run_port, self._inputs, tolerance)

    def _run_source(self, inputs: Tensors) -> Tensors | None:
        outputs = self._tried(lambda: self._model.source.run(inputs))
        return outputs and self._rules.judged(outputs)

    def _run_port(self, inputs: Tensors, reference: Tensors | None = None) -> Tensors | None:
        reference = reference or self._run_source(inputs) or self._model.reference.first
        outputs = self._tried(lambda: self._pairing.run(self._port.run, inputs, reference))
        return outputs and self._rules.unmasked(Case(Sample(inputs, ""), reference), outputs)

    def _agree(self, inputs: Tensors) -> bool | None:
        expected = self._run_source(inputs)
        got = expected and self._run_port(inputs, expected)
        if expected is None or got is None:
            return None
        precision = self._candidate.precision
        return all(name in got and matches_roughly(got[name], array, precision) for name, array in expected.items())

    def _tried(self, call: Callable[[], _T]) -> _T | None:
        """Run a model on inputs that it may refuse."""
        if self._runner.seconds_left:
            with contextlib.suppress(CheckStopped, UsageError):
                return call()
        self._model.source.restart_if_dead()
        self._port.restart_if_dead()
        return None


def culprit_from(mistake: Mistake) -> Culprit:
    first = mistake.places[0] if mistake.places else Origin()
    places = tuple(dict.fromkeys(place.place for place in mistake.places if place.place))
    subject = listing(places, _PLACES_NAMED, separator="; ")
    if len(places) > 1:
        subject = f"{counted(len(places), 'layer')} ({subject})"
    elif mistake.places and mistake.origin.module:
        subject = f"{subject or 'its layer'} (for the source's '{mistake.origin.module}')"
    message = f"{subject}: {mistake.hint}" if subject else mistake.hint
    if mistake.proof:
        message += f". {_PROOFS[mistake.proof]}"
    return Culprit(
        nodes=mistake.nodes,
        ops=mistake.operators,
        module=mistake.origin.module,
        source=mistake.origin.source,
        reproducer=None,
        stage="port",
        message=message,
        max_abs=mistake.max_abs,
        port_module=first.module,
        port_source=first.source,
        hint=mistake.hint,
        proved=bool(mistake.proof),
        port_places=places,
        side_by_side=mistake.side_by_side,
    )
