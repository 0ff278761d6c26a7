from torch import nn


def build():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
