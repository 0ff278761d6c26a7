"""Marking a Keras model's layers while it is traced, so that each operation's name shows its layer."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, Self

import tensorflow as tf

from convcheck.graph.origin import Origin

from . import private_keras

_SCOPE_FORMAT = "layer-{}-"
_SCOPE_PATTERN = re.compile(r"layer-(\d+)-")
_WRAPPER_SCOPE = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|Func|import")


class LayerScopes:
    """A context manager in which each layer's operations are traced under a name scope with the layer's number.

    Keras's own scopes are ambiguous. They add counters to the layers' names, so `dense_1` may be the layer of that
    name or another call of `dense`.
    """

    def __init__(self, model: Any) -> None:
        self._layers = private_keras.sublayers(model)
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for number, layer in enumerate(self._layers):
            fields = vars(layer)
            if "call" in fields:
                self._undo.callback(fields.__setitem__, "call", fields["call"])
            else:
                self._undo.callback(fields.pop, "call")
            fields["call"] = _scoped_call(layer, _SCOPE_FORMAT.format(number))
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def origin(self, name: str, operator: str) -> Origin:
        """Get the origin of a TensorFlow operation from the scopes in its name."""
        if numbers := _SCOPE_PATTERN.findall(name):
            layers = [self._layers[int(number)] for number in numbers]
            return Origin(".".join(layer.name for layer in layers), operator=type(layers[-1]).__name__)
        if self._layers:  # The operation is outside all of the model's layers.
            return Origin(operator=operator)
        return scope_origin(name, operator)


def scope_origin(name: str, operator: str) -> Origin:
    """Get an operation's origin from its name scopes, for a model that has no Keras layers."""
    first_name = name.split(";")[0]  # TFLite joins the names of the operations that it fuses.
    scopes = first_name.split("/")[:-1]
    return Origin(".".join(scope for scope in scopes if not _WRAPPER_SCOPE.fullmatch(scope)), operator=operator)


def _scoped_call(layer: Any, scope: str) -> Callable[..., Any]:
    """Wrap a layer's `call` so that it runs under `scope`, and so that a BatchNorm is traced as one operation."""
    original = layer.call

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(scope):
            is_inference_norm = type(layer).__name__ == "BatchNormalization" and not kwargs.get("training")
            if is_inference_norm and _can_fuse(layer, args):
                return _fused_batch_norm(layer, args[0])
            return original(*args, **kwargs)

    if type(layer).__module__.startswith(("keras", "tf_keras")):
        return tf.autograph.experimental.do_not_convert(call)  # type: ignore[no-any-return]
    return call


def _can_fuse(layer: Any, args: tuple[Any, ...]) -> bool:
    """Check that this is Keras 3's own BatchNorm, on a float32 NHWC tensor."""
    if not args:
        return False
    x = args[0]
    is_channels_last = tf.nest.flatten(layer.axis) in ([-1], [x.shape.rank - 1])
    return (
        is_channels_last and x.shape.rank == 4 and x.dtype == tf.float32 and type(layer).__module__.startswith("keras")
    )


def _fused_batch_norm(layer: Any, x: Any) -> Any:
    """Compute a BatchNorm as one operation.

    Keras 3 computes it with elementwise operations, and freezing would then fold its four weights into two.
    """
    mean = tf.convert_to_tensor(layer.moving_mean)
    scale = tf.ones_like(mean) if layer.gamma is None else layer.gamma
    offset = tf.zeros_like(mean) if layer.beta is None else layer.beta
    return tf.compat.v1.nn.fused_batch_norm(
        x, scale, offset, mean, layer.moving_variance, layer.epsilon, is_training=False
    )[0]
