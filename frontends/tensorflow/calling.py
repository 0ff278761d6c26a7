"""Calling conventions: how named tensors become the arguments of a Keras model or a TensorFlow function."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from convcheck.errors import UsageError, brief
from convcheck.tensors import Dim, Tensors, TensorSpec, is_array, leaf_paths, to_array

from . import private_keras


@dataclass(frozen=True)
class CallingConvention:
    """A model's named inputs, and the way to call it with them."""

    inputs: tuple[TensorSpec, ...]
    call: Callable[[Mapping[str, Any]], Any]
    """The function that runs the model on named tensors."""
    example: Tensors | None = None


def spec_of(name: str, tensor: Any) -> TensorSpec:
    """Describe a tensor or a `tf.TensorSpec`. An unknown size of the first axis is named `batch`."""
    shape = tf.TensorShape(tensor.shape)
    dtype = tf.as_dtype(tensor.dtype).name
    if shape.rank is None:
        return TensorSpec(name, None, dtype)
    return TensorSpec(name, with_named_batch(list(shape)), dtype)


def with_named_batch(sizes: Sequence[int | None]) -> tuple[Dim, ...]:
    """Name the size of the first axis `batch`, if it is unknown."""
    if sizes and sizes[0] is None:
        return ("batch", *sizes[1:])
    return tuple(sizes)


def of_keras(model: Any, example: object) -> CallingConvention:
    """Derive the convention of a Keras model, which is always called in inference mode."""
    takes_training = {"training", "kwargs"} & inspect.signature(model.call).parameters.keys()
    mode = {"training": False} if takes_training else {}
    if getattr(model, "inputs", None):
        return _from_input_layers(model, mode, example)
    return _from_call_method(model, mode, example)


def _from_input_layers(model: Any, mode: dict[str, bool], example: object) -> CallingConvention:
    """Derive the convention of a functional or Sequential model from its input layers."""
    structure = private_keras.input_structure(model)
    tensors = tf.nest.flatten(structure)
    is_flat_dict = isinstance(structure, Mapping) and len(structure) == len(tensors)
    # tf.nest flattens a dict in the order of its sorted keys.
    names = sorted(structure) if is_flat_dict else list(map(private_keras.input_layer_name, tensors))
    arrays = [to_array(leaf) for leaf in tf.nest.flatten(example) if leaf is not None]

    def call(given: Mapping[str, Any]) -> Any:
        return model(tf.nest.pack_sequence_as(structure, [given[name] for name in names]), **mode)

    return CallingConvention(tuple(map(spec_of, names, tensors)), call, dict(zip(names, arrays, strict=False)) or None)


def _from_call_method(model: Any, mode: dict[str, bool], example: object) -> CallingConvention:
    """Derive the convention of a subclassed or unbuilt model, which has no input layers, from its `call` method."""

    def call_in_mode(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs, **mode)

    signature = inspect.signature(model.call)
    if example is not None:
        return _from_example(call_in_mode, signature, example)
    convention = _from_signature(call_in_mode, signature)
    shape = _built_input_shape(model)
    if shape is None:
        return convention
    first = TensorSpec(convention.inputs[0].name, ("batch", *shape[1:]))
    return CallingConvention((first, *convention.inputs[1:]), convention.call)


def _built_input_shape(model: Any) -> tuple[int | None, ...] | None:
    """Get the shape that the model was built for, if it was built for a single tensor."""
    shapes = list(private_keras.build_shapes(model).values())
    if len(shapes) != 1 or not isinstance(shapes[0], tuple):
        return None
    if not all(size is None or isinstance(size, int) for size in shapes[0]):
        return None
    return shapes[0]


def of_function(function: Any, example: object) -> CallingConvention:
    """Derive a function's convention from the first that it has: an input signature, an example, or parameters."""
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        args, kwargs = function.structured_input_signature
        return _from_template(function, args, kwargs, None)
    signature = inspect.signature(getattr(function, "python_function", function))
    if getattr(function, "input_signature", None):
        return _from_template(function, function.input_signature, {}, signature)
    if example is not None:
        return _from_example(function, signature, example)
    return _from_signature(function, signature)


def _from_signature(function: Any, signature: inspect.Signature) -> CallingConvention:
    """Make each named parameter an input, except `training`."""
    inputs = []
    for parameter in signature.parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and parameter.name != "training":
            inputs.append(TensorSpec(parameter.name, optional=parameter.default is not parameter.empty))

    def call(given: Mapping[str, Any]) -> Any:
        first, *rest = given  # Keras 2 requires its first argument to be positional.
        return function(given[first], **{name: given[name] for name in rest})

    return CallingConvention(tuple(inputs), call)


def _from_example(function: Any, signature: inspect.Signature, example: object) -> CallingConvention:
    """Use an example as the template. It is a dict of keyword arguments, a tuple of arguments, or just one."""
    if isinstance(example, Mapping):
        return _from_template(function, (), example, signature)
    args = example if isinstance(example, tuple) else (example,)
    return _from_template(function, args, {}, signature)


def _from_template(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], signature: inspect.Signature | None
) -> CallingConvention:
    """Make each tensor or `tf.TensorSpec` in `args` and `kwargs` an input. The other values are passed unchanged."""
    try:
        template = dict(signature.bind(*args, **kwargs).arguments) if signature else {"args": tuple(args), **kwargs}
    except TypeError as error:
        raise UsageError(f"the example inputs do not fit the model: {brief(error)}.") from error
    leaves = {_input_name(path, leaf): leaf for path, leaf in leaf_paths(template) if _is_input(leaf)}

    def call(given: Mapping[str, Any]) -> Any:
        arguments = _fill_template(template, iter(leaves), given)
        if signature is None:
            return function(*arguments.pop("args"), **arguments)
        bound = inspect.BoundArguments(signature, arguments)
        return function(*bound.args, **bound.kwargs)

    if all(isinstance(leaf, tf.TensorSpec) for leaf in leaves.values()):
        return CallingConvention(tuple(spec_of(name, leaf) for name, leaf in leaves.items()), call)
    arrays = {name: to_array(leaf) for name, leaf in leaves.items()}
    inputs = tuple(TensorSpec(name, None, array.dtype.name) for name, array in arrays.items())
    return CallingConvention(inputs, call, arrays)


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, tf.TensorSpec) or is_array(leaf)


def _input_name(path: tuple[str | int, ...], leaf: Any) -> str:
    if isinstance(leaf, tf.TensorSpec) and leaf.name:
        return str(leaf.name)
    return ".".join(map(str, path))


def _fill_template(template: Any, names: Iterator[str], tensors: Mapping[str, Any]) -> Any:
    """Copy a nested template, and replace each input in it with the tensor that has the next of `names`."""
    if isinstance(template, Mapping):
        return {key: _fill_template(item, names, tensors) for key, item in template.items()}
    if isinstance(template, tuple | list):
        items = [_fill_template(item, names, tensors) for item in template]
        return items if isinstance(template, list) else tuple(items)
    return tensors[next(names)] if _is_input(template) else template
