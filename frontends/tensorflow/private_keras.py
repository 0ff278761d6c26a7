"""Every use that this frontend makes of the private API of Keras 3 and of tf_keras, which is Keras 2.

A new version of either can move any of these names. tests/test_private_frontends.py checks each one.
"""

from typing import Any


def is_layer(model: object) -> bool:
    """Check whether `model` is a layer or a model of either Keras, without importing one."""
    return hasattr(model, "_flatten_layers")


def sublayers(model: Any) -> list[Any]:
    """List the layers inside a model, at any depth. Anything that is not a Keras layer has none."""
    return list(model._flatten_layers(include_self=False)) if is_layer(model) else []


def build_shapes(model: Any) -> dict[str, Any]:
    """Get the shapes that Keras 3 passed to the model's `build`, by parameter. It is empty for an unbuilt model."""
    return getattr(model, "_build_shapes_dict", None) or {}


def input_structure(model: Any) -> Any:
    """Get a functional model's input tensors, nested as the model takes them. A Sequential has a single tensor."""
    in_keras_2 = getattr(model, "_nested_inputs", model.inputs[0])
    return getattr(model, "_inputs_struct", in_keras_2)


def input_layer_name(tensor: Any) -> str:
    """Get the name of the layer that produced one of a model's input tensors."""
    return tensor._keras_history[0].name  # type: ignore[no-any-return]
