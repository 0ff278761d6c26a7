"""From a float model to a checked TensorRT engine in int8. Without a GPU, the engine is built and then simulated."""

import tempfile
from pathlib import Path

import torch
from make_model import stripes, train

import convcheck

BACKEND = "tensorrt:rtx:precision=int8" + ("" if torch.cuda.is_available() else ":simulate")
MIN_SNR = 45.0

model = train()
calibration = [stripes(16)[0] for _ in range(8)]
data = [stripes(16) for _ in range(4)]

report = convcheck.compare(model, data, BACKEND, calibration=calibration)
print(report)
loss = report[BACKEND].loss
assert report.passed, "it has no bug and no bad scale"
assert loss is not None and loss.snr_db is not None and loss.snr_db < MIN_SNR, "but it loses too much"

repair = convcheck.repair(model, BACKEND, data, calibration=calibration, min_snr=MIN_SNR)
assert repair.plan is not None
print(*repair.plan.summary(), sep="\n")

with tempfile.TemporaryDirectory() as folder:
    convcheck.convert(model, BACKEND, data, plan=repair.plan, min_snr=MIN_SNR, out=folder)
    print(*(path.relative_to(folder) for path in Path(folder).glob("regions/*")), sep="\n")
