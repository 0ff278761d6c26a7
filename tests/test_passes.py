"""Passes leave a valid graph that computes the same, keep origins, and leave their input alone."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from convcheck.evaluators import evaluate_constants
from convcheck.graph import storage
from convcheck.graph.cut import cut
from convcheck.graph.finish import finish
from convcheck.graph.lower import lower
from convcheck.graph.model import input_specs, output_specs
from convcheck.graph.origin import Origin, origin_of
from convcheck.graph.partition import partition
from convcheck.graph.pin import pin
from convcheck.graph.precision import compute_in_float32, widen
from support import graphs
from support.graphs import normal, plain


def operators(graph):
    return [node.op_type for node in graph.graph]


def applied(transform, graph):
    before = storage.to_proto(graph).SerializeToString()
    result = transform(graph)
    assert storage.to_proto(graph).SerializeToString() == before
    onnx.checker.check_model(storage.to_proto(result), full_check=True)
    return result


def assert_same_results(graph, other, inputs):
    expected, got = plain(graph, inputs), plain(other, inputs)
    assert list(got) == list(expected)
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], rtol=1e-5, atol=1e-6, strict=True)


def test_nodes_keep_their_names_and_the_rest_get_unique_ones():
    proto = graphs.model("(float[2] x) => (float[2] y) { a = Relu(x)  b = Neg(a)  c = Abs(b)  y = Exp(c) }")
    for node, name in zip(proto.graph.node, ["twin", "twin", "", "n2"], strict=True):
        node.name = name
    graph = finish(ir.from_proto(proto), lambda _: Origin())
    assert [node.name for node in graph.graph] == ["twin", "twin_2", "n2_2", "n2"]


def test_outputs_that_are_inputs_constants_or_repeats_get_nodes_and_names_of_their_own():
    text = "(float[2] x) => (float[2] x, y, y, float c) { y = Neg(x)  c = Constant <value_float = 2.0> () }"
    names = ["same", "x2", "again", "two"]
    graph = applied(lambda g: finish(g, lambda _: Origin(), ["in"], names), ir.from_proto(graphs.model(text)))
    results = plain(graph, {"in": np.float32([1, 3])})
    assert {name: y.tolist() for name, y in results.items()} == dict(
        zip(names, [[1, 3], [-1, -3], [-1, -3], 2], strict=True)
    )


def test_pinning_folds_shape_arithmetic():
    text = """(float[n, m, 4] x) => (float[n, k] y, int64[3] size) {
        size = Shape(x)  first = Slice(size, zero, one)  shape = Concat <axis = 0> (first, rest)
        flat = Reshape(x, shape)  gain = CastLike(one, flat)  y = Mul(flat, gain)
    }"""
    graph = graphs.graph(text, zero=np.array([0]), one=np.array([1]), rest=np.array([-1]))
    pinned = applied(lambda g: pin(g, {"x": (2, 3, 4)}, evaluate_constants), graph)
    assert operators(pinned) == ["Reshape", "Mul", "Identity"]
    assert [spec.shape for spec in output_specs(pinned)] == [(2, 12), (3,)]
    assert origin_of(pinned.graph[0]).module == "at.n3"
    assert input_specs(graph)[0].shape == ("n", "m", 4)
    assert_same_results(graph, pinned, {"x": normal(2, 3, 4)})


@pytest.mark.parametrize(("rows", "kept"), [(1, "Neg"), (3, "Mul")])
def test_pinning_takes_a_branch_that_depends_on_shapes(rows, kept):
    text = """(float[n] x) => (float[n] y) {
        size = Size(x)  single = Equal(size, one)
        y = If(single) <
            then_branch = t () => (float[n] a) { a = Neg(x) },
            else_branch = e () => (float[n] b) { two = Constant <value_float = 2.0> ()  b = Mul(x, two) }
        >
    }"""
    graph = graphs.graph(text, one=np.array(1))
    pinned = applied(lambda g: pin(g, {"x": (rows,)}, evaluate_constants), graph)
    assert operators(pinned) == [kept, "Identity"]
    assert_same_results(graph, pinned, {"x": normal(rows)})


def test_pinning_leaves_random_draws_and_quantized_weights_unfolded():
    text = "(float[2] x) => (y) { r = RandomUniform <shape = [2]> ()  w = DequantizeLinear(q, s)  y = Sum(x, r, w) }"
    graph = graphs.graph(text, q=np.int8([1, 2]), s=np.float32(0.5))
    assert operators(pin(graph, {"x": (2,)}, evaluate_constants)) == operators(graph)


@pytest.mark.parametrize("call", ["Celu <alpha = 2.0> (x)", "Mish(x)", "Selu(x)", "LayerNormalization(x, w)"])
def test_lowering_replaces_an_operator_by_its_body(call):
    graph = graphs.graph(f"(float[2, 4] x) => (float[2, 4] y) {{ y = {call} }}", w=(4,))
    lacking = graph.graph[0].op_type
    lowered = applied(lambda g: lower(g, lambda h: {n.name: "" for n in h.graph if n.op_type == lacking}).graph, graph)
    assert lacking not in operators(lowered)
    assert {origin_of(node).module for node in lowered.graph} == {"at.n0"}
    assert all(node.name.startswith("n0/") for node in lowered.graph)
    assert_same_results(graph, lowered, {"x": normal(2, 4)})


HALF = "(float[2, 4] x) => (float16[2, 4] y) { h = Cast <to = 10> (x)  y = MatMul(h, w) }"


def test_widening_reaches_weights_and_casts():
    w, x = normal(4, 4).astype(np.float16), normal(2, 4).astype(np.float64) / 3
    wide = applied(widen, graphs.graph(HALF, w=w))
    np.testing.assert_allclose(plain(wide, {"x": x})["y"], x @ w.astype(np.float64), rtol=1e-13, strict=True)


def test_computing_in_float32_keeps_the_interface():
    graph = graphs.graph(HALF, w=normal(4, 4).astype(np.float16))
    changed = applied(lambda g: compute_in_float32(g, lambda node: node.op_type == "MatMul")[0], graph)
    assert output_specs(changed) == output_specs(graph)
    assert [value.dtype for value in changed.graph.node("n1").inputs] == [ir.DataType.FLOAT] * 2


def random_graph(random):
    values, lines = ["x"], []
    for number in range(random.integers(4, 30)):
        operator = random.choice(["Add", "Mul", "Max", "Tanh", "Neg", "Sin"])
        arguments = random.choice(values[-6:], 2 if operator in ("Add", "Mul", "Max") else 1)
        lines.append(f"v{number} = {operator}({', '.join(arguments)})")
        values.append(f"v{number}")
    outputs = ", ".join(f"float[3] {name}" for name in dict.fromkeys([values[-1], *random.choice(values[1:], 2)]))
    return graphs.graph(f"(float[3] x) => ({outputs}) {{ {'  '.join(lines)} }}")


def descendants(nodes):
    found, pending = set(), list(nodes)
    while pending:
        new = set(pending.pop().successors()) - found
        found |= new
        pending += new
    return found


@pytest.mark.parametrize("seed", range(40))
def test_partitions_are_convex_and_change_no_output(seed):
    random = np.random.default_rng(seed)
    graph = random_graph(random)
    declined = {node.name for node in graph.graph if random.random() < 0.3}
    split = partition(graph, lambda node: "no" if node.name in declined else None)
    regions = [{graph.graph.node(node.name) for node in part.graph} for part in split.regions.values()]
    assert set(split.declined) == declined
    assert sorted(node.name for region in regions for node in region) == sorted(
        {n.name for n in graph.graph} - declined
    )
    for region in regions:
        assert not descendants(descendants(region) - region) & region

    values = {"x": normal(3) / 2}
    for node in split.host.graph:
        part = split.regions.get(node.name) or cut(split.host, [node], node.outputs)
        values |= plain(part, values)
    for name, expected in plain(graph, values).items():
        np.testing.assert_array_equal(values[name], expected)
