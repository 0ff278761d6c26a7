"""Peak memory of a comparison, over all its processes, against the weights of a model of more than 2 GB.

python benchmarks/large.py
"""

import tempfile
from pathlib import Path

import torch
from footprint import measure
from torch import nn

_WIDTH, _LAYERS = 4096, 33


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH), nn.GELU()) for _ in range(_LAYERS))
    )
    weights = sum(parameter.nbytes for parameter in model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.eval(), path := Path(folder, "model.pt"))
        del model
        run = measure("compare", path, "--samples", 2, "--no-cache", "--out", folder)
    print(
        f"exit status {run.status}; {weights / 1e9:.2f} GB of weights; the peak is {run.peak / weights:.2f} times that"
    )


if __name__ == "__main__":
    main()
