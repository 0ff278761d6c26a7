"""Run TVM's OpenCL kernels through pyopencl: python run_opencl.py INPUTS.npz OUTPUTS.npz

This file imports neither TVM nor convcheck. PYOPENCL_CTX chooses the device.
"""

import functools
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from safetensors.numpy import load_file


@functools.cache
def open_context() -> Any:
    return cl.create_some_context(interactive=False)


class Launcher:
    """A model's kernels and buffers on an OpenCL device.

    `plan` has the size of each buffer, the buffer numbers of the inputs and outputs, and the launches in order.
    `constants` has the contents of the constant buffers, by number.
    """

    def __init__(self, source: str, plan: Mapping[str, Any], constants: Mapping[str, Any]) -> None:
        context = open_context()
        self.device = context.devices[0].name
        self._plan = plan
        self._queue = cl.CommandQueue(context)
        self._buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, max(size, 1)) for size in plan["bytes"]]
        for number, array in constants.items():
            self._upload(int(number), array)
        program = cl.Program(context, source).build(["-w"]) if source else None
        self._kernels = [cl.Kernel(program, step["kernel"]) for step in plan["steps"]]
        for kernel, step in zip(self._kernels, plan["steps"], strict=True):
            kernel.set_args(*(self._buffers[number] for number in step["buffers"]))

    @classmethod
    def open(cls, folder: Path) -> "Launcher":
        """Load the files that convcheck wrote to `folder`."""
        plan = json.loads((folder / "launches.json").read_text())
        return cls((folder / "kernels.cl").read_text(), plan, load_file(folder / "launches.safetensors"))

    def resident(self, arrays: Mapping[str, Any]) -> Callable[[], None]:
        """Copy the inputs to the device. Return a function that launches the kernels, with no transfers."""
        for name, number in zip(self._plan["input_names"], self._plan["inputs"], strict=True):
            self._upload(number, arrays[name])
        return self._launch

    def run(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        self.resident(arrays)()
        results = {}
        for name, (number, shape, dtype) in zip(self._plan["output_names"], self._plan["outputs"], strict=False):
            results[name] = np.empty(shape, dtype)
            if results[name].size:
                cl.enqueue_copy(self._queue, results[name], self._buffers[number])
        return results

    def _upload(self, number: int, array: Any) -> None:
        if array.nbytes != self._plan["bytes"][number]:
            raise ValueError(f"an array of {array.dtype} {array.shape} does not fit its buffer")
        if array.size:
            cl.enqueue_copy(self._queue, self._buffers[number], np.ascontiguousarray(array))

    def _launch(self) -> None:
        for kernel, step in zip(self._kernels, self._plan["steps"], strict=True):
            cl.enqueue_nd_range_kernel(self._queue, kernel, step["global"], step["local"])
        self._queue.finish()


if __name__ == "__main__":
    launcher = Launcher.open(Path(__file__).parent)
    outputs = launcher.run(np.load(sys.argv[1]))
    np.savez(sys.argv[2], **outputs)
