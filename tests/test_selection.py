"""`--only`, `--ignore` and `--mask-by`."""

import numpy as np
import pytest

import convcheck
from convcheck import UsageError
from support import graphs

SOURCE = graphs.model(
    """(float[2, 4, 4] x, int64[2, 4] mask) => (float[2, 4, 4] hidden, float[2, 4] pooled) {
        hidden = Tanh(x)  pooled = ReduceMax<keepdims = 0>(hidden, axes) }""",
    axes=np.array([2]),
)
DATA = {"x": graphs.normal(2, 4, 4), "mask": np.array([[1, 1, 1, 0], [1, 1, 0, 0]])}


def zeroes_padding(x, mask):
    return {"hidden": np.tanh(x) * mask[..., None].astype(np.float32), "pooled": np.tanh(x).max(2)}


def compare(port, data=DATA, **options):
    return convcheck.compare(SOURCE, data, against=port, locate=False, **options)


def test_a_port_may_lack_an_output_that_is_left_out(cli):
    graphs.saved(SOURCE, "m.onnx")
    port = "(float[2, 4, 4] x, int64[2, 4] mask) => (float[2, 4, 4] hidden) { hidden = Tanh(x) }"
    command = ("compare", "m.onnx", "--against", graphs.saved(graphs.model(port), "port.onnx"), "--no-locate")
    failed = cli(*command)
    assert (failed.status, "pass --ignore pooled" in failed.out) == (1, True)
    for flags in (("--ignore", "pooled"), ("--only", "hidden", "--backends", "onnxruntime")):
        passed = cli(*command, *flags)
        assert (passed.status, "outputs that were not judged: pooled" in passed.out) == (0, True)
    cli(*command, "--only", "hiden").assert_refused("Did you mean 'hidden'")
    cli(*command, "--ignore", "hidden,pooled").assert_refused("no output")


def test_errors_on_padding_are_named_and_can_be_masked():
    (check,) = compare(zeroes_padding).checks
    assert check.status == "fail" and "all the errors lie on padding, where 'mask' is 0" in check.notes[0]
    assert compare(zeroes_padding, mask_by="mask").passed


def test_a_mask_hides_no_other_error():
    def wrong_in(name, position):
        def port(x, mask):
            outputs = zeroes_padding(x, mask)
            outputs[name][position] += 0.01
            return outputs

        return port

    assert compare(wrong_in("hidden", (0, 2, 0)), mask_by="mask").verdict == "fail"
    assert not any("padding" in note for note in compare(wrong_in("hidden", (0, 2, 0))).checks[0].notes)
    # The pooled output has the mask's shape only by chance.
    assert compare(wrong_in("pooled", (0, 3)), mask_by="mask").verdict == "fail"
    assert compare(zeroes_padding, DATA | {"mask": 0 * DATA["mask"]}, mask_by="mask").verdict == "incomplete"
    with pytest.raises(UsageError, match="negative"):
        compare(zeroes_padding, DATA | {"mask": DATA["mask"] - 1}, mask_by="mask")
