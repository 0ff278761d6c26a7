"""Tracing a Keras model so that its layers can be told in the graph."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, Self

import tensorflow as tf

from convcheck.graph.origin import Origin

_MARK = "layer-{}-"
_MARKED = re.compile(r"layer-(\d+)-")
_WRAPPER = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|Func|import")


class Layers:
    """A context manager, in which each layer's operations are traced under a scope that numbers it.

    Keras's own scopes do not serve: they add counters to the layers' names, and `dense_1` may then be either.
    """

    def __init__(self, model: Any) -> None:
        self._layers = list(model._flatten_layers(include_self=False)) if hasattr(model, "_flatten_layers") else []
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for number, layer in enumerate(self._layers):
            fields = vars(layer)
            if "call" in fields:
                self._stack.callback(fields.__setitem__, "call", fields["call"])
            else:
                self._stack.callback(fields.pop, "call")
            fields["call"] = _scoped(layer, _MARK.format(number))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def origin(self, name: str, operator: str) -> Origin:
        """From the name of a TensorFlow operation."""
        if numbers := _MARKED.findall(name):
            layers = [self._layers[int(number)] for number in numbers]
            return Origin(".".join(layer.name for layer in layers), operator=type(layers[-1]).__name__)
        return scope_origin("" if self._layers else name, operator)


def scope_origin(name: str, operator: str) -> Origin:
    scopes = name.split(";")[0].split("/")[:-1]  # TFLite joins the names of the operations that it fuses.
    return Origin(".".join(scope for scope in scopes if not _WRAPPER.fullmatch(scope)), operator=operator)


def _scoped(layer: Any, scope: str) -> Callable[..., Any]:
    own = layer.call

    @functools.wraps(own)
    def call(*args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(scope):
            is_fusable = type(layer).__name__ == "BatchNormalization" and not kwargs.get("training")
            return _batch_norm(layer, args[0]) if is_fusable and _fits(layer, args) else own(*args, **kwargs)

    return (
        tf.autograph.experimental.do_not_convert(call)
        if type(layer).__module__.startswith(("keras", "tf_keras"))
        else call
    )


def _fits(layer: Any, args: tuple[Any, ...]) -> bool:
    is_last = args and tf.nest.flatten(layer.axis) in ([-1], [args[0].shape.rank - 1])
    return (
        bool(is_last)
        and args[0].shape.rank == 4
        and args[0].dtype == tf.float32
        and type(layer).__module__.startswith("keras")
    )


def _batch_norm(layer: Any, x: Any) -> Any:
    """Keras 3 spells it out, and freezing would then merge its four weights into two."""
    mean = tf.convert_to_tensor(layer.moving_mean)
    scale = tf.ones_like(mean) if layer.gamma is None else layer.gamma
    offset = tf.zeros_like(mean) if layer.beta is None else layer.beta
    return tf.compat.v1.nn.fused_batch_norm(
        x, scale, offset, mean, layer.moving_variance, layer.epsilon, is_training=False
    )[0]
