"""What `bench` and `tune` report. No test here depends on how long anything takes."""

import csv
import json
from pathlib import Path

import pytest

from convcheck.timing.latency import TimingOptions, summary, timings
from support import graphs
from support.command import UNRULY

NETWORK = """(float[n, 4, 8, 8] x) => (y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w)  r = Relu(a)  b = Conv <pads = [1, 1, 1, 1]> (r, w)
    s = Relu(b)  y = Softmax(s) }"""


def test_figures():
    calls = []
    assert (
        len(timings(lambda: calls.append(0), TimingOptions(warmup=2, repeats=5, min_seconds=0))) == len(calls) - 2 == 5
    )
    assert summary([0.001, 0.002, 0.006]) == pytest.approx(
        {"median": 2, "mean": 3, "std": 2.160247, "p95": 5.6, "runs": 3}
    )


def test_each_row_has_its_figures_and_its_accuracy(cli):
    graphs.saved(graphs.mlp("n"), "=m.onnx")
    quick = ("--repeats", 2, "--min-time", 0, "--warmup", 0, "--fill", "ones", "--end-to-end", "--atol", 0.01)
    outcome = cli(
        "bench",
        "=m.onnx",
        "--backends",
        f"onnxruntime,{UNRULY}:Biased:share=0.5",
        "--batch-size",
        "1,3",
        "--precision",
        "fp32,fp16",
        *quick,
    )
    with Path("convcheck-out/bench.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert outcome.status == 1
    assert [(row["batch"], row["status"]) for row in rows] == [
        (b, s) for b in "13" for s in ("reference", "pass", "pass", "fail", "fail")
    ]
    assert all(
        row["model"] == "'=m.onnx"
        and float(row["throughput"]) == pytest.approx(1000 * int(row["batch"]) / float(row["median_ms"]))
        for row in rows
    )
    assert outcome.checks["onnxruntime:precision=fp16"]["latency_ms"]["runs"] == 2


def test_the_profile_names_each_kernels_nodes(cli):
    graphs.saved(graphs.model(NETWORK, w=(4, 4, 3, 3)), "m.onnx")
    outcome = cli(
        "bench",
        "m.onnx",
        "--backends",
        "relax,tensorrt:simulate,onnxruntime",
        "--counters",
        "--repeats",
        2,
        "--min-time",
        0,
        "--atol",
        1e-4,
    )
    profiles = {name: check["profile"] for name, check in outcome.checks.items()}
    layer = next(kernel for kernel in profiles["relax"] if "convolution" in kernel["name"])
    assert (layer["calls"], sorted(layer["nodes"])) == (2, ["n0", "n1", "n2", "n3"])
    assert layer["counters"] or "gives no CPU performance counters" in outcome.out
    assert [(kernel["name"], len(kernel["nodes"])) for kernel in profiles["tensorrt:simulate"]] == [("region_0", 5)]
    assert sum(kernel["share"] for kernel in profiles["onnxruntime"]) == pytest.approx(1)
    assert all(kernel["origins"] for kernel in profiles["onnxruntime"] if kernel["name"].startswith("Conv"))
    trace = json.loads(next(Path("convcheck-out/profile").glob("*relax.trace.json")).read_text())["traceEvents"]
    assert len(trace) == sum(kernel["calls"] for kernel in profiles["relax"])


@pytest.mark.long
def test_tuning_resumes_and_is_applied(cli):
    import tvm

    from convcheck.backends.relax import tuning
    from convcheck.backends.relax.importer import import_graph
    from convcheck.backends.relax.pipeline import kernels_of
    from convcheck.backends.relax.targets import this_cpu

    model = graphs.model("(float[32, 64] x) => (y) { a = MatMul(x, w)  y = Relu(a) }", w=(64, 64))
    assert "2 trials, 2 in all" in cli("tune", graphs.saved(model, "m.onnx"), "--trials", 2).out
    with Path("convcheck-out/tuning/database_tuning_record.json").open("a") as file:
        file.write("[0,[[[")
    assert "2 trials, 4 in all" in cli("tune", "m.onnx", "--trials", 2).out

    # Whether a schedule wins depends on the clock, so the best one is entered by hand.
    kernels = kernels_of(import_graph(graphs.finished(model)).module, this_cpu())
    kernel = next(f for f in kernels.functions.values() if isinstance(f, tvm.tirx.PrimFunc))
    Path("convcheck-out/tuning/winners.json").write_text(
        json.dumps(tuning.best_of(Path("convcheck-out/tuning"), kernel, this_cpu()))
    )
    outcome = cli("compare", "m.onnx", "--backends", "relax:tuning=convcheck-out/tuning", "--samples", 2)
    assert outcome.status == 0 and "tuned schedules matched 1 of 1 kernels" in outcome.out
    cli("compare", "m.onnx", "--backends", "relax:tuning=nowhere").assert_refused("no finished tuning")
