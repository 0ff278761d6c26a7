"""A torch model as a source."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from convcheck.errors import Unsupported, UsageError, brief
from convcheck.graph.model import Graph
from convcheck.graph.weights import mark_trained
from convcheck.plugins import Description, Intermediate, LoadOptions, Source, SourcePart, Step
from convcheck.tensors import Tensors, digest_of_tensors, named_leaves, to_array

from . import exporting
from .caches import opened
from .calling import Calling, dtype_name, of_module, to_tensor
from .fingerprint import fingerprint
from .guessing import Guess, guess_inputs
from .modes import evaluating
from .steps import EXPORTER, Recorder, Steps

_ROWS_FOR_STATISTICS = 4


@dataclass(frozen=True)
class TorchSource(Source):
    module: nn.Module
    calling: Calling
    kind: str
    notes: tuple[str, ...] = ()
    program: torch.export.ExportedProgram | None = None
    traced: Guess | None = None
    options: LoadOptions = LoadOptions()  # noqa: RUF009  (it is frozen)
    _latest: dict[object, Steps] = field(default_factory=dict)

    def describe(self) -> Description:
        return Description(
            framework="torch",
            kind=self.kind,
            inputs=self.calling.inputs,
            example=self.calling.example,
            declared=self.traced,
            float_dtype=dtype_name(self._first_weight.dtype),
            notes=self.notes,
            self_contained=not isinstance(self.module, torch.jit.ScriptModule),  # A trace follows the sample's values.
            took=() if self.program or isinstance(self.module, torch.jit.ScriptModule) else ("training",),
            libraries=("torch", "torchvision", "onnxscript"),
        )

    def fingerprint(self) -> str:
        return fingerprint(self.module)

    def guess_inputs(self) -> Sequence[Guess]:
        guesses = guess_inputs(self.module, self.calling.inputs, dtype_name(self._first_weight.dtype))
        rows = _ROWS_FOR_STATISTICS if self.options.training else 1
        return [tuple(replace(spec, shape=(rows, *(spec.shape or ())[1:])) for spec in guess) for guess in guesses]

    def run(self, inputs: Tensors) -> Tensors:
        args, kwargs = self.calling.bind(dict(zip(inputs, self._tensors(inputs), strict=True)))
        with evaluating(self.module, self.options.training), torch.no_grad():
            leaves = named_leaves(opened(self.module(*args, **kwargs)), taken=inputs)
            for name, leaf in leaves.items():
                if not isinstance(leaf, torch.Tensor | int | float):
                    raise UsageError(
                        f"the model's output '{name}' is a {type(leaf).__name__}, which cannot be compared. "
                        "Wrap the model in one that returns only tensors."
                    )
            return {name: to_array(torch.as_tensor(leaf)).copy() for name, leaf in leaves.items()}

    @contextlib.contextmanager
    def resident(self, inputs: Tensors) -> Iterator[Callable[[], object]]:
        args, kwargs = self.calling.bind(dict(zip(inputs, self._tensors(inputs), strict=True)))
        with evaluating(self.module, self.options.training), torch.no_grad():
            yield lambda: self.module(*args, **kwargs)

    def translate(self, inputs: Tensors) -> Graph:
        outputs = list(self.run(inputs))
        flat = exporting.Flat(self.module, self.calling, list(inputs))
        with evaluating(self.module, self.options.training), exporting.quietly():
            graph = exporting.to_graph(flat, self._tensors(inputs), outputs, self.program, self.options.any_batch)
        mark_trained(graph, {name for name, _ in self.module.named_parameters(remove_duplicate=False)})
        return graph

    def export(self, form: str, inputs: Tensors, path: Path) -> None:
        if form != "torch.export":
            return super().export(form, inputs, path)
        flat = exporting.Flat(self.module, self.calling, list(inputs))
        try:
            with evaluating(self.module, self.options.training), exporting.quietly(), path.open("wb") as file:
                torch.export.save(exporting.to_program(flat, self._tensors(inputs)), file)
        except Exception as error:
            raise Unsupported(f"torch.export refuses the model: {brief(error)}") from error

    def intermediates(self, inputs: Tensors) -> Iterable[Intermediate]:
        try:
            return self._steps("graph", inputs).intermediates()
        except Unsupported:
            args, kwargs = self.calling.bind(dict(zip(inputs, self._tensors(inputs), strict=True)))
            with evaluating(self.module, self.options.training), torch.no_grad(), Recorder() as recorder:
                self.module(*args, **kwargs)
            return recorder.seen  # type: ignore[no-any-return]

    def steps(self, form: str, inputs: Tensors) -> Sequence[Step]:
        return self._steps(form, inputs).steps()

    def part(self, form: str, inputs: Tensors, names: Sequence[str]) -> SourcePart:
        if (piece := self._steps(form, inputs).piece(names)) is None:
            raise Unsupported("these operators give no tensor")
        source = TorchSource(piece.module, of_module(piece.module, piece.tensors), "part")
        return SourcePart(source, source.calling.example or {}, piece.code, EXPORTER)

    def _steps(self, form: str, inputs: Tensors) -> Steps:
        """Kept for one sample, of which a search asks for many parts."""
        key = (form, digest_of_tensors(inputs))
        if key not in self._latest:
            flat, tensors = exporting.Flat(self.module, self.calling, list(inputs)), self._tensors(inputs)
            self._latest.clear()
            try:
                with evaluating(self.module, self.options.training), exporting.quietly():
                    is_graph = form == "graph"  # Without operators in place, each value stays as it was made.
                    program = (
                        exporting.as_translated(flat, tensors)
                        if is_graph
                        else exporting.to_program(flat, tensors).run_decompositions({})
                    )
                    self._latest[key] = Steps(program, (tensors, {}))
            except Exception as error:
                raise Unsupported(f"torch.export refuses the model: {brief(error)}") from error
        return self._latest[key]

    @property
    def _first_weight(self) -> torch.Tensor:
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(()))

    def _tensors(self, inputs: Tensors) -> tuple[torch.Tensor, ...]:
        return tuple(to_tensor(array, self._first_weight.device) for array in inputs.values())
