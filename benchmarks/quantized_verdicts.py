"""Healthy, miscalibrated and buggy quantized ports: does `compare`, with no tolerance, give each its stage and layer?

python benchmarks/quantized_verdicts.py [--seed N] [MODEL ...]
"""

import argparse
import logging
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from quantized_ports import by_onnx_runtime, by_tensorflow
from quantized_ports.torch_models import MODELS
from quantized_ports.trial import KINDS, Batch

import convcheck

_KERAS = "digits Keras net"
_PORTS_OF_A_KIND = {"digits classifier": 4, "digits mobile net": 4, "digits transformer": 6, "ResNet-18": 3, _KERAS: 7}


def _batch(name: str, folder: Path, seed: int) -> Batch:
    random = np.random.default_rng([seed, list(_PORTS_OF_A_KIND).index(name)])
    if name == _KERAS:
        return by_tensorflow.make_batch(folder, _PORTS_OF_A_KIND[name], random)
    return by_onnx_runtime.make_batch(MODELS[name](), folder, _PORTS_OF_A_KIND[name], random)


def _count(batch: Batch) -> Counter[str]:
    counts: Counter[str] = Counter()
    data = batch.images if batch.labels is None else [(batch.images, batch.labels)]
    report = convcheck.compare(batch.model, data, against=[trial.path for trial in batch.trials])
    for trial, check in zip(batch.trials, report.checks, strict=True):
        counts.update({trial.kind: 1, f"{trial.kind} status": trial.has_right_status(check)})
        counts.update(ports=1, explained=trial.is_explained(check))
        print(trial.kind, trial.form, trial.fault, trial.modules[:1], check.status, check.loss, sep="; ", flush=True)
        if not trial.is_explained(check):
            print("  MISSED:", check.message, *(f"\n  {one.stage}: {one.message}" for one in check.culprits))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("models", nargs="*", default=list(_PORTS_OF_A_KIND))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = {}
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = _count(_batch(name, Path(folder), arguments.seed))
    rows["all"] = sum(rows.values(), Counter())
    print(f"\n| Model | healthy: pass | miscalibrated: fail | buggy: fail | right stage and layer |\n|---|{'--:|' * 4}")
    for name, counts in rows.items():
        cells = [f"{counts[f'{kind} status']} of {counts[kind]}" for kind in KINDS]
        print(f"| {name} | {' | '.join(cells)} | {counts['explained']} of {counts['ports']} |")


if __name__ == "__main__":
    main()
