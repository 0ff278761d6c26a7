"""A model that TensorFlow runs, as a source."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import tensorflow as tf

from convcheck.errors import Unsupported, brief
from convcheck.graph.model import Graph
from convcheck.plugins import Description, Intermediate, Source
from convcheck.tensors import Tensors, named_leaves, to_array

from .calling import Calling
from .layers import Layers
from .translating import from_function, inner_tensors

_T = TypeVar("_T")


@dataclass(frozen=True)
class TensorFlowSource(Source):
    calling: Calling
    kind: str
    model: Any = None
    """What owns the variables, which a function does not keep alive."""
    notes: tuple[str, ...] = ()
    took: tuple[str, ...] = ()

    def describe(self) -> Description:
        return Description(
            framework="tensorflow",
            kind=self.kind,
            inputs=self.calling.inputs,
            example=self.calling.example,
            notes=self.notes,
            libraries=("tensorflow", "tensorflow-cpu", "keras", "tf2onnx"),
            self_contained=True,
            took=self.took,
        )

    def fingerprint(self) -> str | None:
        variables = getattr(self.model, "weights", None) or getattr(self.model, "variables", ())
        digest = hashlib.sha256()
        for variable in variables:
            digest.update(to_array(variable).tobytes())
        return digest.hexdigest() if variables else None

    def run(self, inputs: Tensors) -> Tensors:
        results = self.calling.call({name: tf.constant(array) for name, array in inputs.items()})
        return {name: to_array(leaf) for name, leaf in named_leaves(results, taken=inputs).items()}

    @contextlib.contextmanager
    def resident(self, inputs: Tensors) -> Iterator[Callable[[], object]]:
        """As a graph, which is how TensorFlow is deployed."""
        function, tensors = tf.function(self.calling.call), {name: tf.constant(x) for name, x in inputs.items()}
        yield lambda: function(tensors)

    def translate(self, inputs: Tensors) -> Graph:
        """With the model's dynamic dimensions, or failing that, with the sample's sizes."""
        outputs = list(self.run(inputs))
        return self._traced(
            inputs, lambda function, layers: from_function(function, list(inputs), outputs, layers.origin)
        )

    def intermediates(self, inputs: Tensors) -> Iterable[Intermediate]:
        return self._traced(inputs, lambda function, layers: inner_tensors(function, inputs, layers.origin))

    def _traced(self, inputs: Tensors, use: Callable[[Any, Layers], _T]) -> _T:
        declared = {spec.name: spec.shape for spec in self.calling.inputs}
        loose = {
            name: array.shape
            if (shape := declared[name]) is None
            else [d if isinstance(d, int) else None for d in shape]
            for name, array in inputs.items()
        }
        outputs = list(self.run(inputs))

        def flat(*tensors: Any) -> list[Any]:
            leaves = named_leaves(self.calling.call(dict(zip(inputs, tensors, strict=True))), taken=inputs)
            return [tf.convert_to_tensor(leaves[name]) for name in outputs]

        for shapes in (loose, {name: array.shape for name, array in inputs.items()}):
            specs = [tf.TensorSpec(shapes[name], array.dtype) for name, array in inputs.items()]
            try:
                with Layers(self.model) as layers:
                    function = tf.function(flat).get_concrete_function(*specs)
                return use(function, layers)
            except Exception as error:
                failure = error
        raise Unsupported(f"tf2onnx cannot translate the model: {brief(failure)}") from failure
