"""Porting a Keras model to torch by hand, with convcheck to say where the port goes wrong."""

import keras
import torch
from torch import nn

import convcheck

keras.utils.set_random_seed(0)
source = keras.Sequential(
    [
        keras.Input((16, 16, 3)),
        keras.layers.Conv2D(8, 3, padding="same", name="conv"),
        keras.layers.BatchNormalization(name="norm"),
        keras.layers.ReLU(),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(4, name="head"),
    ]
)


class Port(nn.Module):
    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8, epsilon)
        self.head = nn.Linear(8, 4)
        self.conv.weight.data = torch.tensor(source.get_layer("conv").get_weights()[0]).permute(3, 2, 0, 1)
        self.head.weight.data = torch.tensor(source.get_layer("head").get_weights()[0]).T
        for layer in (self.conv, self.head):
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.norm(self.conv(image)).relu()
        logits: torch.Tensor = self.head(features.mean((2, 3)))
        return logits


# The port is NCHW, so convcheck transposes its input.
# The bug: torch's default epsilon is 1e-5, but Keras's is 1e-3. allclose at 1e-3 would not notice.
report = convcheck.compare(source, against=Port(epsilon=1e-5).eval())
print(report)
assert [culprit.module for culprit in report.checks[0].culprits] == ["norm"]
assert report.checks[0].culprits[0].hint == "epsilon is 1e-05 here, and 0.001 in the source"

convcheck.assert_equivalent(source, Port(epsilon=1e-3).eval())

# Or let convcheck write the port.
print(convcheck.convert(source, to="torch"))
