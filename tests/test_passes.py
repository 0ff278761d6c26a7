"""Passes leave a valid graph that computes the same, keep origins, and leave their input alone."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from convcheck.evaluators import evaluate_constants
from convcheck.graph import storage
from convcheck.graph.cut import cut
from convcheck.graph.decisions import exposing
from convcheck.graph.finish import finish
from convcheck.graph.lower import lower
from convcheck.graph.lowering.opsets import with_opset
from convcheck.graph.model import all_nodes, input_specs, output_specs
from convcheck.graph.narrowing import emulate_tf32, with_precision
from convcheck.graph.origin import Origin, origin_of, parent_of, with_parents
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


def lowering(operator):
    def lacks(graph):
        return {node.name: "" for node in all_nodes(graph) if node.op_type == operator}

    return lambda graph: lower(graph, lacks, evaluate_constants).whole()


def pinning(graph):
    return pin(graph, {"x": (4, 4)}, evaluate_constants)


def in_precision(precision):
    return lambda graph: with_precision(graph, precision).graph


# Each id extends an earlier one, as the id of a derived node would.
NESTED_IDS = ["dense", "dense/MatMul", "dense/MatMul/1"]
BRANCHES = """If(yes) <
    then_branch = t () => (float[4, 4] p) { q = Neg(a)  p = Abs(q) },
    else_branch = e () => (float[4, 4] r) { r = Exp(a) }>"""
LOOP = """Loop(two, "", a) <body = step (int64 i, bool go, float[4, 4] s) => (bool on, float[4, 4] t)
    { on = Identity(go)  u = Mish(s)  t = Neg(u) }>"""
# The operator of the middle node, the opset, and the passes to run.
DERIVATIONS = {
    "branch": (BRANCHES, 18, [pinning]),
    "rewrite": ("LpNormalization(a)", 18, [lowering("LpNormalization")]),
    "function body": ("Mish(a)", 18, [lowering("Mish")]),
    "function body in a loop": (LOOP, 18, [lowering("Mish")]),
    "unrolled loop": (LOOP, 18, [lowering("Loop"), lowering("Mish")]),
    "opset that adds nodes": ("Softmax <axis = 0> (a)", 11, [lambda graph: with_opset(graph, 13)]),
    "opset that replaces a node": ("Upsample(a, scales)", 9, [lambda graph: with_opset(graph, 13)]),
    "fp16": ("MatMul(a, a)", 18, [in_precision("fp16")]),
    "bf16 from an old opset": ("Softmax <axis = 0> (a)", 11, [in_precision("bf16")]),
    "fp64": ("MatMul(a, a)", 18, [in_precision("fp64")]),
    "tf32": ("MatMul(a, a)", 18, [in_precision("tf32"), emulate_tf32]),
    "float32": ("MatMul(a, a)", 18, [in_precision("fp16"), lambda graph: compute_in_float32(graph, lambda _: True)[0]]),
    "exposing": ("Mish(a)", 18, [lambda graph: exposing(graph, {"b"}), lowering("Mish")]),
}


@pytest.mark.parametrize("has_origins", [True, False])
@pytest.mark.parametrize("case", DERIVATIONS)
def test_a_derived_node_has_the_node_that_it_serves_as_its_parent(case, has_origins):
    call, opset, passes = DERIVATIONS[case]
    text = f"(float[4, 4] x) => (float[4, 4] y) {{ a = Relu(x)  b = {call}  y = Sigmoid(b) }}"
    proto = graphs.model(text, opset, yes=np.array(True), two=np.array(2), scales=np.float32([1, 1]))
    for node, name in zip(proto.graph.node, NESTED_IDS, strict=True):
        node.name = name
    original = graphs.finished(proto) if has_origins else finish(ir.from_proto(proto), lambda _: Origin())
    graph = with_parents(original)
    for run_pass in passes:
        graph = run_pass(graph)

    assert operators(graph) != operators(original) or len(list(all_nodes(graph))) > len(list(all_nodes(original)))
    first, middle, last = NESTED_IDS
    for node in all_nodes(graph):
        if node.op_type == "Cast":  # A cast is named after the node that it serves, or after the graph's input.
            expected = first if node.name == "x/wide" else re.sub(r"(/(in|out)\d_\d)+$", "", node.name)
            expected = expected if expected in (first, last) else middle
        else:
            expected = {"Relu": first, "Sigmoid": last}.get(node.op_type, middle)
        assert parent_of(node) == expected, node.name


def test_a_folded_output_keeps_its_parent():
    proto = graphs.model("(float[n, 4] x) => (int64[2] y) { y = Shape(x) }")
    proto.graph.node[0].name = "dense/Shape"
    graph = pinning(with_parents(graphs.finished(proto)))
    assert [(node.op_type, parent_of(node)) for node in graph.graph] == [("Identity", "dense/Shape")]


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
