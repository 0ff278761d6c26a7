"""Small ONNX models, written as text."""

import numpy as np
import onnx
import onnx_ir as ir

from convcheck import evaluators
from convcheck.build.backends import make_backend, precision_of
from convcheck.build.prepare import build
from convcheck.build.spec import parse_spec
from convcheck.graph.finish import finish
from convcheck.graph.origin import Origin


def model(text, opset=18, domains="", **weights):
    """A weight given as a shape is drawn at random. Node i is named `n<i>`."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> g {text}')
    random = np.random.default_rng(0)
    for name, weight in weights.items():
        array = (0.4 * random.standard_normal(weight)).astype(np.float32) if isinstance(weight, tuple) else weight
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    for position, node in enumerate(proto.graph.node):
        node.name = f"n{position}"
    return proto


def graph(text, **arguments):
    return finished(model(text, **arguments))


def finished(proto):
    return finish(ir.from_proto(proto), lambda node: Origin(module=f"at.{node.name}"))


def saved(proto, path):
    onnx.save(proto, path)
    return path


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def build_here(spec, graph, inputs):
    """A backend's build in this process, which is much quicker than a whole comparison."""
    shapes = {name: array.shape for name, array in inputs.items()}
    return build(make_backend(parse_spec(spec)), graph, shapes, precision_of(parse_spec(spec)))


def plain(graph, inputs):
    return evaluators.first().build(graph).run(inputs)


def mlp(batch="1"):
    text = f"(float[{batch}, 6] x) => (float[{batch}, 3] y) {{ a = MatMul(x, w1) b = Tanh(a) y = MatMul(b, w2) }}"
    return model(text, w1=(6, 8), w2=(8, 3))
