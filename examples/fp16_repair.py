"""A normalization that squares large activations overflows in float16. `repair` keeps just that part in float32."""

import torch
from torch import nn

import convcheck


class Norm(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), Norm(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)).eval()
data = list(600 * torch.randn(4, 2, 16))

report = convcheck.compare(model, data, "relax:precision=fp16")
print(report)
assert report.verdict == "fail"

repair = convcheck.repair(model, "relax:precision=fp16", data)
assert repair.plan is not None
print(*repair.plan.summary(), sep="\n")

module = convcheck.convert(model, "relax:precision=fp16", data, plan=repair.plan)
print(module["main"].script())
