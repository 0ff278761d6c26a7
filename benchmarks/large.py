"""Peak memory of a comparison, over all its processes, as a multiple of the model's weights of over 2 GB.

python benchmarks/large.py
"""

import tempfile
from pathlib import Path

import torch
from footprint import measure
from torch import nn

_WIDTH = 4096
_LAYERS = 33


def main() -> None:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH), nn.GELU()) for _ in range(_LAYERS)]
    model = nn.Sequential(*blocks)
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        torch.save(model.eval(), path)
        del model, blocks  # Leave the RAM to the comparison.
        run = measure("compare", path, "--samples", 2, "--no-cache", "--out", folder)
    ratio = run.peak / weight_bytes
    print(f"exit status {run.status}; {weight_bytes / 1e9:.2f} GB of weights; the peak is {ratio:.2f} times that")


if __name__ == "__main__":
    main()
