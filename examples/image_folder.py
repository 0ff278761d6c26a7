"""Top-1 accuracy in float16 on a folder of labelled images, which this script draws itself."""

import tempfile
from pathlib import Path

from make_model import stripes, train
from PIL import Image

import convcheck

model = train()
with tempfile.TemporaryDirectory() as folder:
    for number, (image, label) in enumerate(zip(*stripes(40), strict=True)):
        (path := Path(folder, str(int(label)), f"{number}.png")).parent.mkdir(exist_ok=True)
        Image.fromarray((image / 8 + 0.5).clamp(0, 1).mul(255).byte().permute(1, 2, 0).numpy()).save(path)

    steps = {"preset": "unit", "mean": 0.5, "std": 0.125}
    report = convcheck.compare(model, folder, "relax:precision=fp16", preprocess=steps, max_accuracy_drop="1%")

print(report)
assert report.passed and report["relax:precision=fp16"].metrics["top1"] > 0.9
