"""A quantized graph as its judge sees it, and the roundings that its runs do not show."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from convcheck.envelopes.allowance import difference
from convcheck.errors import CheckStopped
from convcheck.judge.case import Allowances, Case
from convcheck.quantization.findings import Tracing, Weighing, WrongKernel
from convcheck.quantization.study import Version
from convcheck.tensors import Tensors, is_float


class QuantizedModel(Protocol):
    """A quantized graph with the source's inputs and outputs. Each method may raise `CheckStopped`."""

    def trace(self, inputs: Tensors, reference: Tensors) -> Tracing:
        """Study the graph that takes these inputs, unless that has been done. It comes before the other calls."""

    def run(self, inputs: Tensors, version: Version) -> Tensors: ...

    def draws(self, inputs: Tensors, version: Version) -> list[Tensors]: ...

    def weigh(self, samples: Sequence[Tensors]) -> Weighing: ...

    def wrong_kernels(self, inputs: Tensors) -> list[WrongKernel]: ...


@dataclasses.dataclass(frozen=True)
class UnseenRounding:
    """Widens by the roundings that one version of the graph does not show."""

    model: QuantizedModel
    version: Version

    def __call__(self, case: Case, outputs: Tensors, allowances: Allowances) -> Allowances:
        try:
            runs = self.model.draws(case.sample.inputs, self.version)
            centre = self.model.run(case.sample.inputs, self.version) if runs else {}
        except CheckStopped:
            return {}
        wider = {}
        for name in outputs.keys() & centre.keys():
            moves = [
                np.abs(difference(run[name], centre[name])) for run in runs if run[name].shape == centre[name].shape
            ]
            if moves and is_float(centre[name].dtype) and centre[name].shape == outputs[name].shape:
                spread = np.maximum(np.max(moves, axis=0), np.sqrt(np.square(moves).mean()))
                wider[name] = dataclasses.replace(allowances[name], unit=allowances[name].unit + spread, noise=None)
        return wider
