"""Peak memory and time of a comparison, against the number of samples.

python benchmarks/scaling.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from footprint import measure
from studied import digits, digits_classifier

_COUNTS = (1_000, 5_000, 10_000)
_ROWS_IN_A_SAMPLE = 32


def main() -> None:
    images, labels = digits(held_out=False)
    random = np.random.default_rng(0)
    costs = {}
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.pt")
        data = Path(folder, "data.npz")
        out = Path(folder, "out")
        torch.save(digits_classifier(), model)
        for count in _COUNTS:
            chosen = random.integers(len(images), size=count * _ROWS_IN_A_SAMPLE)
            noise = random.normal(0, 0.05, images[chosen].shape).astype(np.float32)
            np.savez(data, input=images[chosen] + noise, labels=labels[chosen])
            run = measure("compare", model, "--data", data, "--batch-size", _ROWS_IN_A_SAMPLE, "--out", out)
            report = json.loads((out / "report.json").read_text())
            assert run.status == 0 and report["checks"][0]["samples"] == count
            seconds = sum(report["durations_s"][stage] for stage in ("reference", "run", "judge"))
            costs[count] = (run.peak, run.main_peak, seconds / count)
    print("| Samples | Peak memory, all processes | Peak memory, the command | Time for a sample |\n|--:|--:|--:|--:|")
    for count, figures in costs.items():
        ratios = (f"{figure / base:.2f}" for figure, base in zip(figures, costs[_COUNTS[0]], strict=True))
        print(f"| {count:,} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
