"""Train a small network to tell which way stripes run, and save the whole module: python make_model.py model.pt"""

import math
import sys
from pathlib import Path

import torch
from torch import nn

SIDE = 32
DIRECTIONS = 4


def stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw noisy images of stripes. Return them with the direction of each as its label."""
    labels = torch.randint(DIRECTIONS, (count,))
    angle = (labels * math.pi / DIRECTIONS).reshape(-1, 1, 1, 1)
    x = torch.arange(SIDE)
    y = x[:, None]
    phase = 6 * torch.rand(count, 3, 1, 1)
    waves = torch.sin(angle.cos() * x + angle.sin() * y + phase)
    return waves + torch.randn_like(waves), labels


def train() -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * (SIDE // 4) ** 2, DIRECTIONS),
    )
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(60):
        images, labels = stripes(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval()


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(train(), path)
    print(f"saved {path}")
