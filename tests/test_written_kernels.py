"""The kernels whose loops are written out, against ONNX Runtime, on random shapes and for each kind of registers."""

import numpy as np
import pytest

from convcheck.backends.relax import pipeline
from convcheck.backends.relax.importer import import_graph
from convcheck.backends.relax.machine import Machine, Program
from convcheck.backends.relax.pipeline import compile_kernels, kernels_of
from convcheck.backends.relax.pipeline.in_place import concatenate_in_place
from convcheck.backends.relax.pipeline.processor import Processor
from convcheck.backends.relax.targets import this_cpu
from convcheck.build.backends import make_backend
from convcheck.build.free_axes import free_axes_of
from convcheck.build.prepare import prepare
from convcheck.build.spec import parse_spec
from support import graphs
from support.graphs import normal, plain

REGISTERS = {"AVX-512": Processor(64, 32), "AVX2": Processor(32, 16), "NEON": Processor(16, 32)}


@pytest.fixture(params=REGISTERS)
def random(request, monkeypatch):
    """LLVM compiles vectors of any width for this CPU, so each processor's loops can run here."""
    monkeypatch.setattr(Processor, "of", lambda *_: REGISTERS[request.param])
    return lambda seed=0: np.random.default_rng([seed, list(REGISTERS).index(request.param)])


def run(text, inputs, **weights):
    """Return the output, ONNX Runtime's, and the kernels' names."""
    signature = ", ".join(f"float{list(array.shape)} {name}" for name, array in inputs.items())
    graph = graphs.graph(f"({signature}) => (y) {{ {text} }}", opset=20, **weights)
    target = this_cpu()
    module = kernels_of(import_graph(graph).module, target)
    got = Machine(Program(compile_kernels(module, target), list(inputs), ["y"])).run(inputs)["y"]
    return got, plain(graph, inputs)["y"], " ".join(name.name_hint for name in module.get_global_vars())


def kernels_that_match(text, inputs, **weights):
    got, expected, names = run(text, inputs, **weights)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.nanmax(np.abs(expected)), strict=True)
    return names


@pytest.mark.parametrize("seed", range(3))
def test_winograd_takes_any_size_and_padding(random, seed):
    draw = random(seed)
    channels, columns = int(draw.choice([36, 64, 132])), int(draw.choice([40, 64, 96]))
    x = normal(draw.integers(1, 4), channels, *draw.integers(9, [14, 24, 70][seed], 2))
    text = f"a = Conv <pads = {draw.integers(0, 3, 4).tolist()}> (x, w, b)  s = Sigmoid(a)  y = Mul(a, s)"
    assert "winograd" in kernels_that_match(text, {"x": x}, w=(columns, channels, 3, 3), b=(columns,))


def test_a_broadcast_may_enlarge_a_written_kernels_result(random):
    inputs = {"x": normal(1, 48, 12, 13), "other": normal(3, 48, 12, 13, seed=1)}
    text = "a = Conv <pads = [1, 1, 1, 1]> (x, w)  y = Add(a, other)"
    assert "winograd" in kernels_that_match(text, inputs, w=(48, 48, 3, 3))


@pytest.mark.parametrize("seed", range(3))
def test_a_depthwise_layer_takes_any_window(random, seed):
    draw = random(seed)
    channels = int(draw.choice([[4, 7], [24, 58], [144, 268]][seed]))
    size, strides, dilations = (draw.integers(1, most + 1, 2).tolist() for most in (7, 3, 2))
    window = f"pads = {draw.integers(0, 5, 4).tolist()}, strides = {strides}, dilations = {dilations}"
    x = normal(draw.integers(1, 3), channels, draw.integers(13, 18), draw.integers(13, 70))
    text = f"a = Conv <group = {channels}, {window}> (x, w, b)  y = HardSwish(a)"
    assert "depthwise" in kernels_that_match(text, {"x": x}, w=(channels, 1, *size), b=(channels,))


@pytest.mark.parametrize(("groups", "width"), [(13, 2), (5, 4), (19, 8)])
def test_narrow_groups_share_a_vector_and_keep_a_nan_to_themselves(random, groups, width):
    draw = random(width)
    x = normal(2, groups * width, 9, draw.integers(9, 40))
    x[0, -1, 4, 4] = np.nan
    text = f"a = Conv <group = {groups}, pads = [1, 1, 1, 1], strides = {draw.integers(1, 3, 2).tolist()}> (x, w, b)"
    names = kernels_that_match(f"{text}  y = Neg(a)", {"x": x}, w=(groups * width, width, 3, 3), b=(groups * width,))
    assert ("depthwise" in names) == (2 * width <= Processor.of(None).lanes("float32"))


@pytest.mark.parametrize(("channels", "columns", "size"), [(3, 27, 3), (1, 58, 5), (200, 343, 1)])
def test_a_convolution_of_few_channels_or_few_pixels(random, channels, columns, size):
    text = "a = Conv <pads = [1, 0, 1, 1], strides = [2, 2]> (x, w, b)  y = Elu(a)"
    kernels_that_match(text, {"x": normal(1, channels, 13, 17)}, w=(columns, channels, size, size), b=(columns,))


BRANCHES = """p = Conv(x, first)  a = Relu(p)  b = Conv <pads = [1, 1, 1, 1]> (x, second)  q = Conv(x, third)
    c = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (q)"""


@pytest.mark.parametrize(
    ("text", "remaining"),
    [
        ("y = Concat <axis = 1> (c, a, b)", 0),
        ("d = Concat <axis = 1> (b, a)  y = Concat <axis = 1> (c, d)", 1),
        ("d = Concat <axis = 1> (a, b)  e = Conv(d, last)  y = Add(e, a)", 1),
        ("d = Concat <axis = 1> (a, b)  e = Conv(d, last)  y = Concat <axis = 1> (e, d)", 1),
    ],
)
def test_a_concatenation_is_in_place_unless_an_operand_has_another_reader(random, monkeypatch, text, remaining):
    modules = []
    monkeypatch.setattr(
        pipeline, "concatenate_in_place", lambda x: modules.append(concatenate_in_place(x)) or modules[0]
    )
    weights = {"first": (19, 32, 1, 1), "second": (48, 32, 3, 3), "third": (5, 32, 1, 1), "last": (19, 67, 1, 1)}
    kernels_that_match(f"{BRANCHES}  {text}", {"x": normal(2, 32, 12, 15)}, **weights)
    assert sum(name.name_hint.startswith("concatenate") for name in modules[0].get_global_vars()) == remaining


def test_a_rounded_up_pool_and_a_concatenation(random):
    text = """a = Conv(x, first)  b = Conv(x, second)  c = Concat <axis = 1> (a, b, a)
        y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (c)"""
    names = kernels_that_match(text, {"x": normal(2, 8, 12, 15)}, first=(19, 8, 1, 1), second=(32, 8, 1, 1))
    assert "concatenate" in names


ATTENTION = "t = Transpose <perm = [0, 1, 3, 2]> (k)  p = MatMul(q, t)  s = Div(p, scale)  m = Add(s, mask) "


def attention_inputs(draw, mask_shape=None):
    heads, queries, keys, depth, size = map(int, draw.integers([1, 32, 1, 1, 1], [4, 80, 60, 40, 40]))
    shapes = {"q": (queries, depth), "k": (keys, depth), "v": (keys, size)}
    inputs = {name: normal(2, heads, *shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return inputs | {"mask": normal(*(mask_shape or (2, 1, queries)), keys, seed=3)}


@pytest.mark.parametrize("mask_shape", [None, (1,), (2, 1, 1)])
def test_attention_is_one_kernel(random, mask_shape):
    inputs = attention_inputs(random(len(mask_shape or ())), mask_shape)
    inputs["mask"][..., 1::3] = -np.inf
    names = kernels_that_match(ATTENTION + "w = Softmax(m)  y = MatMul(w, v)", inputs, scale=np.float32(3))
    assert "attention" in names
    assert "softmax" not in names


@pytest.mark.parametrize("guard", ["g = Identity(w)", "n = IsNaN(w)  g = Where(n, zero, w)"])
def test_a_query_whose_keys_are_all_masked_gets_nan_unless_it_is_guarded(random, guard):
    inputs = attention_inputs(random())
    inputs["mask"][0, 0, 5] = -np.inf
    text = f"{ATTENTION} w = Softmax(m)  {guard}  y = MatMul(g, v)"
    assert "attention" in kernels_that_match(text, inputs, scale=np.float32(3), zero=np.float32(0))


def test_attention_reads_heads_in_place_and_leaves_its_weights_to_other_readers(random):
    text = """r = Reshape(x, heads)  q = Transpose <perm = [0, 2, 1, 3]> (r)  t = Transpose <perm = [0, 2, 3, 1]> (r)
        h = Mul(q, scale)  p = MatMul(h, t)  w = Softmax(p)  a = MatMul(w, h)  y = Concat <axis = 3> (a, w)"""
    weights = {"heads": np.array([2, 37, 3, 10]), "scale": np.float32(0.2)}
    assert "attention" in kernels_that_match(text, {"x": normal(2, 37, 30)}, **weights)


@pytest.mark.parametrize("columns", [130, 1000])
def test_a_product_of_one_row(random, columns):
    kernels_that_match("p = Gemm(x, w, b)  y = Relu(p)", {"x": normal(1, 1100)}, w=(1100, columns), b=(columns,))


def test_winograd_confines_a_nan_to_its_patches():
    x = normal(1, 48, 24, 24)
    x[0, 7, 9, 9] = np.nan
    got, expected, names = run("y = Conv <pads = [1, 1, 1, 1]> (x, w)", {"x": x}, w=(48, 48, 3, 3))
    assert "winograd" in names
    assert np.isnan(got[np.isnan(expected)]).all()
    assert np.isfinite(got[..., 16:, :]).all()


def for_any_size(signature, text, shapes, **weights):
    """Check one module at each set of shapes, and return its kernels' names."""
    graph = graphs.graph(f"({signature}) => (y) {{ {text} }}", opset=20, **weights)
    prepared = prepare(make_backend(parse_spec("relax")), graph, shapes[0], limits=free_axes_of(graph, shapes[0], {}))
    module = kernels_of(import_graph(prepared.graph).module, this_cpu())
    machine = Machine(Program(compile_kernels(module, this_cpu()), list(shapes[0]), ["y"]))
    for sizes in shapes:
        inputs = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(sizes.items())}
        expected = plain(graph, inputs)["y"]
        tolerance = 1e-5 * np.abs(expected).max()
        np.testing.assert_allclose(machine.run(inputs)["y"], expected, rtol=0, atol=tolerance, strict=True)
    return " ".join(name.name_hint for name in module.get_global_vars())


def test_winograd_takes_symbolic_sizes(random):
    draw = random()
    columns = int(draw.choice([32, 96, 160]))
    sizes = [(2, 9, 9), (1, 1, 1), (3, 70, 90), *draw.integers(1, [3, 40, 40], (12, 3)).tolist()]
    text = "a = Conv <pads = [1, 1, 1, 1]> (x, w, b)  r = Relu(a)  y = Concat <axis = 1> (r, x)"
    shapes = [{"x": (batch, 80, height, width)} for batch, height, width in sizes]
    names = for_any_size("float[n, 80, h, v] x", text, shapes, w=(columns, 80, 3, 3), b=(columns,))
    assert "winograd" in names


def test_a_depthwise_layer_and_a_gate_take_a_symbolic_batch_and_height(random):
    text = """a = Conv <group = 24, pads = [1, 1, 1, 1], strides = [2, 1]> (x, w)
        m = GlobalAveragePool(a)  g = Sigmoid(m)  y = Mul(a, g)"""
    shapes = [{"x": (batch, 24, height, 17)} for batch, height in ((2, 9), (1, 1), (3, 20))]
    assert "copy" in for_any_size("float[n, 24, h, 17] x", text, shapes, w=(24, 1, 3, 3))


@pytest.mark.parametrize("mask", ["n, 1, 1, length", "length, length"])
def test_attention_takes_a_symbolic_length(random, mask):
    signature = f"float[n, 3, length, 10] q, float[n, 1, length, 10] k, float[n, 3, length, 7] v, float[{mask}] mask"
    shapes = [
        {"q": (n, 3, i, 10), "k": (n, 1, i, 10), "v": (n, 3, i, 7), "mask": (n, 1, 1, i) if "1" in mask else (i, i)}
        for n, i in ((2, 5), (1, 1), (1, 32), (3, 33), (1, 71))
    ]
    names = for_any_size(signature, ATTENTION + "w = Softmax(m)  y = MatMul(w, v)", shapes, scale=np.float32(3))
    assert "softmax" not in names
