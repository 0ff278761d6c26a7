"""How named tensors become the arguments of a Keras model or a TensorFlow function."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from convcheck.errors import UsageError, brief
from convcheck.tensors import Tensors, TensorSpec, is_array, leaf_paths, to_array


@dataclass(frozen=True)
class Calling:
    inputs: tuple[TensorSpec, ...]
    call: Callable[[Mapping[str, Any]], Any]
    example: Tensors | None = None


def spec_of(name: str, tensor: Any) -> TensorSpec:
    """Of a tensor, or a description of one. An unknown leading size is the batch."""
    shape = tf.TensorShape(tensor.shape)
    sizes = None if shape.rank is None else [size if size is not None or n else "batch" for n, size in enumerate(shape)]
    return TensorSpec(name, None if sizes is None else tuple(sizes), tf.as_dtype(tensor.dtype).name)


def of_keras(model: Any, example: object) -> Calling:
    takes_mode = {"training", "kwargs"} & inspect.signature(model.call).parameters.keys()
    mode = {"training": False} if takes_mode else {}
    if not getattr(model, "inputs", None):  # a subclass, or a model that has not been built
        built = getattr(model, "_build_shapes_dict", None) or {}
        calling = _by_parameters(lambda *a, **k: model(*a, **k, **mode), inspect.signature(model.call), example)
        if example is not None or len(built) != 1 or not isinstance(shape := next(iter(built.values())), tuple):
            return calling
        first = TensorSpec(calling.inputs[0].name, ("batch", *shape[1:]))
        return Calling((first, *calling.inputs[1:]), calling.call) if all(map(_is_size, shape)) else calling
    structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", model.inputs[0]))
    tensors = tf.nest.flatten(structure)
    is_named = isinstance(structure, Mapping) and len(structure) == len(tensors)
    names = sorted(structure) if is_named else [tensor._keras_history[0].name for tensor in tensors]
    leaves = [to_array(leaf) for leaf in tf.nest.flatten(example) if leaf is not None]
    return Calling(
        tuple(map(spec_of, names, tensors)),
        lambda given: model(tf.nest.pack_sequence_as(structure, [given[name] for name in names]), **mode),
        dict(zip(names, leaves, strict=False)) or None,
    )


def _is_size(size: object) -> bool:
    return size is None or isinstance(size, int)


def of_function(function: Any, example: object) -> Calling:
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        return _by_template(function, function.structured_input_signature, None)
    signature = inspect.signature(getattr(function, "python_function", function))
    if getattr(function, "input_signature", None):
        return _by_template(function, (function.input_signature, {}), signature)
    return _by_parameters(function, signature, example)


def _by_parameters(function: Any, signature: inspect.Signature, example: object) -> Calling:
    if example is not None:
        arguments = ((), dict(example)) if isinstance(example, Mapping) else (example, {})
        return _by_template(
            function, arguments if isinstance(example, Mapping | tuple) else ((example,), {}), signature
        )
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    specs = tuple(TensorSpec(p.name, optional=p.default is not p.empty) for p in named if p.name != "training")

    def call(given: Mapping[str, Any]) -> Any:
        first, *rest = given  # Keras 2 insists on getting its first argument by position.
        return function(given[first], **{name: given[name] for name in rest})

    return Calling(specs, call)


def _by_template(function: Any, arguments: tuple[Any, Any], signature: inspect.Signature | None) -> Calling:
    """Each tensor, or description of one, in the positional and keyword `arguments` is an input."""
    args, kwargs = tuple(arguments[0]), dict(arguments[1])
    try:
        named = dict(signature.bind(*args, **kwargs).arguments) if signature else {"args": args, **kwargs}
    except TypeError as error:
        raise UsageError(f"the example inputs do not fit the model: {brief(error)}.") from error
    fed = {
        leaf.name if isinstance(leaf, tf.TensorSpec) and leaf.name else ".".join(map(str, path)): leaf
        for path, leaf in leaf_paths(named)
        if isinstance(leaf, tf.TensorSpec) or is_array(leaf)
    }

    def call(given: Mapping[str, Any]) -> Any:
        names = iter(fed)

        def filled(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: filled(item) for key, item in value.items()}
            if isinstance(value, tuple | list):
                return (list if isinstance(value, list) else tuple)(map(filled, value))
            return given[next(names)] if isinstance(value, tf.TensorSpec) or is_array(value) else value

        arguments = filled(named)
        if signature is None:
            return function(*arguments.pop("args"), **arguments)
        bound = inspect.BoundArguments(signature, arguments)
        return function(*bound.args, **bound.kwargs)

    if all(isinstance(leaf, tf.TensorSpec) for leaf in fed.values()):
        return Calling(tuple(spec_of(str(name), leaf) for name, leaf in fed.items()), call)
    arrays = {str(name): to_array(leaf) for name, leaf in fed.items()}
    return Calling(tuple(TensorSpec(name, None, array.dtype.name) for name, array in arrays.items()), call, arrays)
