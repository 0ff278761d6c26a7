"""ONNX files, with their weights inside or beside them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import convcheck
from support import graphs

QUICK = ("--backends", "onnxruntime", "--atol", 1e-5)


def with_external_data(folder="models"):
    Path(folder).mkdir()
    onnx.save(graphs.mlp(), f"{folder}/m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    return f"{folder}/m.onnx"


def test_external_data_reaches_every_backend(cli):
    outcome = cli("compare", with_external_data("my modèls"), "--backends", "relax,torch,onnxruntime,tensorrt:simulate")
    assert outcome.status == 0, outcome.out
    assert outcome.report["reference"] == "onnxruntime"


def test_missing_or_short_external_data(cli):
    path = with_external_data()
    Path("models/weights.bin").write_bytes(b"1234")
    cli("compare", path, *QUICK).assert_refused("weights.bin", "cut short")
    Path("models/weights.bin").unlink()
    cli("compare", path, *QUICK).assert_refused("weights.bin", "missing")


def test_external_data_cannot_lie_outside_the_models_folder(cli):
    proto = onnx.load(path := with_external_data(), load_external_data=False)
    Path("models/weights.bin").rename("weights.bin")
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = "../weights.bin"
    Path(path).write_bytes(proto.SerializeToString())
    cli("compare", path, *QUICK).assert_refused("outside its folder")


def test_weights_listed_as_inputs_are_not_fed():
    proto = graphs.mlp()
    proto.graph.input.append(onnx.helper.make_tensor_value_info("w1", onnx.TensorProto.FLOAT, [6, 8]))
    before = proto.SerializeToString()
    report = convcheck.compare(proto, backends="onnxruntime", atol=1e-5)
    assert (report.passed, report.inputs) == (True, ("x:1x6:float32",))
    assert proto.SerializeToString() == before


def test_where_onnx_runtime_cannot_run_it_the_torch_backend_is_the_reference_and_no_check():
    proto = graphs.model(
        "(double[1, 2, 5, 5] x) => (y) { y = Conv(x, w) }", w=graphs.normal(2, 2, 3, 3).astype(np.float64)
    )
    report = convcheck.compare(proto, backends="relax,torch,onnxruntime")
    assert report.reference == "torch"
    assert [check.status for check in report.checks] == ["pass", "pass", "inconclusive", "unsupported"]
    assert "compared with itself" in report["torch"].message


def test_a_model_that_nothing_can_run_is_bad_input():
    proto = graphs.model("(float[2] x) => (float[2] y) { y = mine.Magic(x) }", domains=', "mine": 1')
    with pytest.raises(convcheck.UsageError, match=r"no reference.*mine\.Magic"):
        convcheck.compare(proto, backends="onnxruntime")
