"""Marking a Keras model's layers while it is traced, so that each operation's name shows its layer and its line."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import onnx_ir as ir
import tensorflow as tf

from convcheck.graph.model import Graph
from convcheck.graph.origin import Origin, origin_of, own_line

from . import built_lines, private_keras

_SCOPE_FORMAT = "layer-{}-"
_SCOPE_PATTERN = re.compile(r"layer-(\d+)-")
_ADDED_BY_TF2ONNX = re.compile(r"(__\d+|:\d+)+$")
_WRAPPER_SCOPE = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|Func|import")


class LayerScopes:
    """A context manager in which each call of a layer is traced under a name scope with that call's number.

    Keras's own scopes are ambiguous. They add counters to the layers' names, so `dense_1` may be the layer of that
    name or another call of `dense`. With `whole_norms`, a BatchNorm of any rank is traced as one operation.
    """

    def __init__(self, model: Any, whole_norms: bool = False) -> None:
        self._layers = private_keras.sublayers(model)
        self._operations = built_lines.recorded_operations(model, self._layers)
        self._whole_norms = whole_norms
        self._calls: list[tuple[Any, str]] = []
        """The layer of each call, and the line that built it into the model."""
        self._counts: Counter[int] = Counter()
        self._traced_lines: dict[str, str] = {}
        self._momenta: dict[str, float] = {}
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for layer in (*self._layers, *self._operations):
            fields = vars(layer)
            if "call" in fields:
                self._undo.callback(fields.__setitem__, "call", fields["call"])
            else:
                self._undo.callback(fields.pop, "call")
            fields["call"] = self._scoped_call(layer)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def read_lines(self, function: Any, entry: Callable[..., object]) -> None:
        """Note the user's line of each operation that a concrete function has traced from within `entry`."""
        for operation in function.graph.get_operations():
            frames = [(frame.filename, frame.lineno, frame.name) for frame in operation.traceback or ()]
            starts = [number for number, frame in enumerate(frames) if frame[0] == entry.__code__.co_filename]
            if starts and (line := own_line(frames[starts[-1] :])):
                self._traced_lines[operation.name] = line
                if scope := _scope_of(operation.name):
                    self._traced_lines.setdefault(scope, line)

    def origin(self, name: str, operator: str) -> Origin:
        """Get the origin of a TensorFlow operation from the scopes in its name."""
        calls = [self._calls[int(number)] for number in _SCOPE_PATTERN.findall(name)]
        traced = (self._traced_lines.get(key, "") for key in (_ADDED_BY_TF2ONNX.sub("", name), _scope_of(name)))
        line = next(filter(None, [*traced, *(built for _, built in reversed(calls))]), "")
        layers = [layer for layer, _ in calls if private_keras.is_layer(layer)]
        if layers:
            origin = Origin(".".join(layer.name for layer in layers), line, type(layers[-1]).__name__)
            if origin.operator == "BatchNormalization":
                self._momenta[origin.module] = layers[-1].momentum
            return origin
        if self._layers:  # The operation is outside all of the model's layers.
            return Origin(source=line, operator=operator)
        return Origin(scope_origin(name, operator).module, line, operator)

    def restore_momentum(self, graph: Graph) -> None:
        """Give each BatchNorm its layer's momentum, which inference does not use, but training a conversion does."""
        for node in graph.graph:
            momentum = self._momenta.get(origin_of(node).module)
            if node.op_type == "BatchNormalization" and momentum is not None:
                node.attributes["momentum"] = ir.AttrFloat32("momentum", momentum)

    def _scoped_call(self, layer: Any) -> Callable[..., Any]:
        """Wrap a layer's `call` so that it runs under a scope, and so that a BatchNorm is traced as one operation."""
        original = layer.call

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def new_scope() -> str:
            self._calls.append((layer, built_lines.line_of(layer, self._counts[id(layer)])))
            self._counts[id(layer)] += 1
            return _SCOPE_FORMAT.format(len(self._calls) - 1)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            with tf.name_scope(new_scope()):
                if is_batch_norm(layer) and not kwargs.get("training") and args and _can_fuse(layer, args[0]):
                    return _fused_batch_norm(layer, args[0])
                if is_batch_norm(layer) and not kwargs.get("training") and args and self._whole_norms:
                    return _batch_norm_of_any_rank(layer, args[0])
                return original(*args, **kwargs)

        if type(layer).__module__.startswith(("keras", "tf_keras")):
            return tf.autograph.experimental.do_not_convert(call)  # type: ignore[no-any-return]
        return call


def _scope_of(name: str) -> str:
    """Cut an operation's name off after its innermost layer."""
    return name[: max((found.end() for found in _SCOPE_PATTERN.finditer(name)), default=0)]


def scope_origin(name: str, operator: str) -> Origin:
    """Get an operation's origin from its name scopes, for a model that has no Keras layers."""
    first_name = name.split(";")[0]  # TFLite joins the names of the operations that it fuses.
    scopes = first_name.split("/")[:-1]
    return Origin(".".join(scope for scope in scopes if not _WRAPPER_SCOPE.fullmatch(scope)), operator=operator)


def is_batch_norm(layer: Any) -> bool:
    """Check that this is Keras 3's own BatchNorm, in float32."""
    is_from_keras = type(layer).__name__ == "BatchNormalization" and type(layer).__module__.startswith("keras")
    return is_from_keras and layer.compute_dtype == "float32"


def _can_fuse(layer: Any, x: Any) -> bool:
    return x.shape.rank == 4 and layer.axis in (-1, 3) and x.dtype == tf.float32


def _batch_norm_of_any_rank(layer: Any, x: Any) -> Any:
    axis = layer.axis % x.shape.rank
    order = [other for other in range(x.shape.rank) if other != axis] + [axis]
    channels_last = tf.transpose(x, order)
    as_image = tf.reshape(channels_last, [tf.shape(x)[0], -1, 1, x.shape[axis]])
    result = tf.reshape(_fused_batch_norm(layer, as_image), tf.shape(channels_last))
    return tf.transpose(result, [order.index(other) for other in range(x.shape.rank)])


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
