"""--resume."""

import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from support import graphs
from support.command import CONVCHECK

FEED = """import os, time, numpy as np
def rows():
    for n in range(60):
        while n == 40 and os.path.exists("hold"):
            time.sleep(0.05)
        time.sleep(0.6 * (n == 30 and os.path.exists("hold")))
        open(f"reached-{n}", "w").close()
        yield np.random.default_rng(n + os.path.exists("other")).standard_normal((1, 6), np.float32), np.int64([n % 3])
"""
COMMAND = ["compare", "m.onnx", "--data", "feed.py:rows", "--backends", "onnxruntime", "--against", "off.onnx"]


def figures(outcome):
    checks = [check | {"search": (check["search"] or {}) | {"seconds": 0}} for check in outcome.checks.values()]
    return [{k: v for k, v in c.items() if k not in ("latency_ms", "durations_s")} for c in checks]


def test_a_killed_run_ends_with_the_figures_of_an_unbroken_one(cli):
    graphs.saved(graphs.mlp(), "m.onnx")
    off = graphs.mlp()
    off.graph.initializer[1].raw_data = (np.frombuffer(off.graph.initializer[1].raw_data, "f4") * 1.00001).tobytes()
    graphs.saved(off, "off.onnx")
    Path("feed.py").write_text(FEED)
    Path("hold").touch()
    with subprocess.Popen([CONVCHECK, *COMMAND]) as process:
        while not Path("reached-39").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    Path("hold").unlink()

    Path("other").touch()
    cli(*COMMAND, "--resume").assert_refused("the data is not the same")
    Path("other").unlink()
    cli(*COMMAND, "--resume", "--atol", 1).assert_refused("other rules")

    resumed = cli(*COMMAND, "--resume")
    assert "resumed after sample 3" in resumed.out
    assert not Path("convcheck-out/convcheck.resume").exists()
    found, unbroken = figures(resumed), cli(*COMMAND)
    assert found == figures(unbroken)
    assert (unbroken.status, unbroken.checks["off.onnx"]["samples"]) == (1, 60)


def test_a_run_of_version_0_1_0_is_refused_and_its_file_is_left_alone(cli):
    stored = Path(__file__).with_name("stored") / "resume-0.1.0"
    shutil.copy(stored / "model.onnx", ".")
    Path("convcheck-out").mkdir()
    shutil.copy(stored / "convcheck.resume", "convcheck-out")
    # This is the command that was killed, so only the version has changed.
    outcome = cli("compare", "model.onnx", "--backends", "onnxruntime", "--samples", 500, "--resume")
    outcome.assert_refused("cannot resume", "without --resume")
    assert Path("convcheck-out/convcheck.resume").read_bytes() == (stored / "convcheck.resume").read_bytes()


PORT = """import os, numpy as np, helper
GAIN = np.load("gain.npy")
calls = []
def port(x):
    calls.append(x)
    if len(calls) == 3 and os.path.exists("crash"):
        raise RuntimeError
    return helper.negated(x) * GAIN
def build():
    return port
"""


@pytest.mark.parametrize("edited", [None, "port.py", "helper.py", "gain.npy"])
def test_a_port_whose_code_or_data_has_changed_is_not_resumed(cli, edited):
    graphs.saved(graphs.model("(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }"), "m.onnx")
    Path("port.py").write_text(PORT)
    Path("helper.py").write_text("def negated(x):\n    return -x\n")
    np.save("gain.npy", np.float32(1))
    Path("crash").touch()
    command = ["compare", "m.onnx", "--against", "port.py:build", "--no-locate"]
    assert cli(*command).status == 3
    Path("crash").unlink()
    if edited is None:
        assert cli(*command, "--resume").status == 0
        return
    with Path(edited).open("ab") as file:
        file.write(b"\n# edited\n")
    cli(*command, "--resume").assert_refused("other checks")
