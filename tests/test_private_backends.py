"""The undocumented parts of the libraries that the backends rely on. See each backend's `private.py`."""

import importlib.metadata
import subprocess
import sys

import pytest

from convcheck.backends.onnxruntime import OnnxRuntime, session
from convcheck.backends.onnxruntime.private import NCHWC_SUFFIX
from convcheck.backends.openvino import OpenVino
from convcheck.backends.openvino.private import BLOCKED_MODULES
from convcheck.errors import Unsupported
from convcheck.graph import storage
from support import graphs
from support.graphs import normal

ONNXRUNTIME_MOVED = "ONNX Runtime has changed. Update backends/onnxruntime/private.py"
OPENVINO_MOVED = "OpenVINO has changed. Update backends/openvino/private.py"


def test_onnxruntime_refuses_a_graph_with_a_known_exception():
    model = graphs.model("(float[2] x) => (float[2] y) { y = NoSuchOperator(x) }")
    with pytest.raises(Exception) as raised:
        session.open_session(model.SerializeToString(), optimize=False)
    assert raised.type is Unsupported, ONNXRUNTIME_MOVED


def test_onnxruntimes_profile_names_kernels_after_nodes():
    graph = graphs.graph("(float[2] x) => (float[2] y) { y = Tanh(x) }")
    events = OnnxRuntime().profiler(graph)({"x": normal(2)}, dict)
    assert [event.nodes for event in events] == [("n0",)], ONNXRUNTIME_MOVED


def test_onnxruntime_names_a_nchwc_node_after_its_output():
    graph = graphs.graph("(float[1, 16, 8, 8] x) => (y) { y = Conv(x, w) }", w=(16, 16, 3, 3))
    events = session.profile(storage.to_proto(graph).SerializeToString(), True, {"x": normal(1, 16, 8, 8)})
    convolutions = [event.nodes[0] for event in events if event.name.startswith("Conv ")]
    # A CPU without NCHWc kernels keeps the node as it is.
    assert convolutions in ([f"y{NCHWC_SUFFIX}"], ["n0"]), ONNXRUNTIME_MOVED


def test_openvino_uses_telemetry_only_in_the_blocked_modules():
    """This reads OpenVINO's files, since importing it unguarded would send the event."""
    blocked = tuple(name.replace(".", "/") + "/" for name in BLOCKED_MODULES)
    sources = [file for file in importlib.metadata.files("openvino") if file.suffix == ".py"]
    users = [str(file) for file in sources if b"telemetry" in file.read_binary()]
    assert users, OPENVINO_MOVED
    assert [file for file in users if not file.startswith(blocked)] == [], OPENVINO_MOVED


def test_openvino_imports_with_its_telemetry_blocked():
    script = "import sys, convcheck.backends.openvino.engine\n"
    script += f"assert all(sys.modules[name] is None for name in {BLOCKED_MODULES})"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{OPENVINO_MOVED}\n{done.stderr}"


def test_openvino_leaves_a_placeholder_for_a_node_that_it_cannot_convert():
    graph = graphs.graph("(float[2, 2] x) => (y) { a = Tanh(x)  y = Det(a) }")
    assert list(OpenVino().refuses(graph)) == ["n1"], OPENVINO_MOVED


def test_dynamo_counts_the_graphs_that_it_compiles():
    import torch

    from convcheck.backends.inductor.private import compiled_graphs

    before = compiled_graphs()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    assert compiled_graphs() == before + 1, "torch has changed. Update backends/inductor/private.py"
