"""The source for a plain function of NumPy arrays, which can be run but has no graph."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from convcheck import registry
from convcheck.data.arguments import call_for, mentions
from convcheck.errors import Crashed, Unsupported
from convcheck.graph.model import Graph
from convcheck.plugins import Argument, Description, Runner, Source
from convcheck.state import State, cache_argument
from convcheck.tensors import Tensors, TensorSpec, named_leaves, to_array

_MAX_UNNAMED_INPUTS = 16


class CallableSource(Source):
    """`arguments` tell what the user's samples are made of."""

    def __init__(self, function: Any, arguments: Sequence[Argument] = ()) -> None:
        self._function = function
        try:
            signature = inspect.signature(function)
        except ValueError:  # Some builtins have no signature.
            signature = inspect.Signature([inspect.Parameter("input", inspect.Parameter.VAR_POSITIONAL)])
        self._parameters = list(signature.parameters.values())
        self._cache_argument = cache_argument(signature.parameters)
        self._call = call_for(signature, arguments, mentions([function]))
        self._may_need_torch = any(argument.is_torch for argument in arguments)
        self._needs_torch = False

    def describe(self) -> Description:
        if self._call is not None:
            call = self._call
            return Description("callable", "callable", call.inputs, positional=True, takes_settings=call.takes_settings)
        inputs: list[TensorSpec] = []
        for parameter in self._parameters:
            if parameter.kind == parameter.VAR_POSITIONAL:
                inputs += [TensorSpec(f"{parameter.name}.{n}", optional=True) for n in range(_MAX_UNNAMED_INPUTS)]
            elif parameter.kind != parameter.VAR_KEYWORD:
                inputs.append(TensorSpec(parameter.name, optional=parameter.default is not parameter.empty))
        return Description("callable", "callable", tuple(inputs), positional=True)

    def run(self, inputs: Tensors) -> Tensors:
        return self._outputs(self._result(inputs), inputs)

    def state(self, inputs: Tensors) -> State | None:
        if self._cache_argument is None:
            return None
        return None if _cache_in(self._result(inputs)) is None else State(tokens=next(iter(inputs)))

    @contextlib.contextmanager
    def stepping(self) -> Iterator[Runner]:
        def step(inputs: Tensors) -> Tensors:
            result = self._result(inputs)
            if self._cache_argument is not None and (cache := _cache_in(result)) is not None:
                carried: dict[str, Any] = {self._cache_argument: cache}
                self._function = functools.partial(function, **carried)
            return self._outputs(result, inputs)

        function = self._function
        try:
            yield step
        finally:
            self._function = function

    def _outputs(self, result: object, inputs: Tensors) -> Tensors:
        leaves = named_leaves(result, taken=inputs)
        outputs = {name: to_array(leaf).copy() for name, leaf in leaves.items()}
        for name, array in outputs.items():
            if array.dtype.kind in "OUS":
                raise Crashed(f"its output '{name}' is a {type(leaves[name]).__name__}, not an array")
        return outputs

    def translate(self, inputs: Tensors) -> Graph:
        raise Unsupported("a callable has no graph")

    def _result(self, inputs: Tensors) -> object:
        """Call it on arrays. If it has never taken those, and the data were torch tensors, call it on such."""
        if self._needs_torch:
            return self._call_on_tensors(inputs)
        try:
            result = self._call_on({name: array.copy("A") for name, array in inputs.items()})
        except Exception as on_arrays:
            if not self._may_need_torch:
                raise
            try:
                result = self._call_on_tensors(inputs)
            except Exception:
                if isinstance(on_arrays, TypeError | AttributeError):  # The arrays' own error says nothing then.
                    raise
                raise on_arrays from None
            self._needs_torch = True
        self._may_need_torch = False
        return result

    def _call_on_tensors(self, inputs: Tensors) -> object:
        as_tensor = registry.role("torch-data").as_tensor
        return self._call_on({name: as_tensor(array) for name, array in inputs.items()})

    def _call_on(self, values: dict[str, Any]) -> object:
        if self._call is not None:
            args, kwargs = self._call.bind(values)
            return self._function(*args, **kwargs)
        keyword_only = {parameter.name for parameter in self._parameters if parameter.kind == parameter.KEYWORD_ONLY}
        arguments = []
        for spec in self.describe().inputs:
            if spec.name not in values or spec.name in keyword_only:
                break
            arguments.append(values.pop(spec.name))
        return self._function(*arguments, **values)


def _cache_in(result: object) -> object:
    return result.get(cache_argument(result)) if isinstance(result, Mapping) else None
