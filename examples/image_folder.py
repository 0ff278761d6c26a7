"""Top-1 accuracy in float16 on a folder of labelled images, which this script draws itself."""

import tempfile
from pathlib import Path

from make_model import stripes, train
from PIL import Image

import convcheck

model = train()
with tempfile.TemporaryDirectory() as folder:
    images, labels = stripes(40)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        class_folder = Path(folder, str(int(label)))
        class_folder.mkdir(exist_ok=True)
        pixels = (image / 8 + 0.5).clamp(0, 1).mul(255).byte()
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(class_folder / f"{number}.png")

    # This undoes the scaling above.
    preprocess = {"preset": "unit", "mean": 0.5, "std": 0.125}
    report = convcheck.compare(model, folder, "relax:precision=fp16", preprocess=preprocess, max_accuracy_drop="1%")

print(report)
assert report.passed
assert report["relax:precision=fp16"].metrics["top1"] > 0.9
