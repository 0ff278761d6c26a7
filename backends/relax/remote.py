"""A module on another machine, over TVM's RPC."""

import functools
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, rpc

from convcheck.errors import Unavailable, brief
from convcheck.tensors import Tensors

from .machine import Program, flat


@dataclass(frozen=True)
class Board:
    host: str
    port: int
    key: str
    is_tracker: bool

    def __str__(self) -> str:
        return (
            f"'{self.key}' of the tracker at {self.host}:{self.port}" if self.is_tracker else f"{self.host}:{self.port}"
        )


@functools.cache
def session_with(board: Board) -> Any:
    """A server takes one connection at a time, so a worker keeps its own for all builds."""
    try:
        if not board.is_tracker:
            return rpc.connect(board.host, board.port, board.key)
        tracker = rpc.connect_tracker(board.host, board.port)
        if not any(server["key"].removeprefix("server:") == board.key for server in tracker.summary()["server_info"]):
            raise Unavailable(
                f"no device is registered as {board}. Start python -m tvm.exec.rpc_server --tracker --key on it"
            )
        return tracker.request(board.key)
    except (OSError, RuntimeError) as error:
        raise Unavailable(
            f"cannot reach {board} ({brief(error)}). Start python -m tvm.exec.rpc_server there, and check its key"
        ) from error


def cpu_of(board: Board) -> tvm.target.Target | None:
    """A server with the whole of TVM can tell. One with only its runtime cannot."""
    try:
        triple, cpu = (
            str(session_with(board).get_function(f"target.llvm_get_system_{what}")()) for what in ("triple", "cpu")
        )
    except (AttributeError, RuntimeError, ValueError):
        return None
    return tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu})


class RemoteMachine:
    """The library and the weights go over once. Its objects are linked there, so no toolchain is needed here."""

    def __init__(self, program: Program, board: Board) -> None:
        session, self._program = session_with(board), program
        self._device = session.device("cpu" if program.device == "llvm" else program.device)
        if not self._device.exist:
            raise Unavailable(f"{board} has no {program.device} device")
        with tempfile.TemporaryDirectory() as folder:
            path = program.executable if isinstance(program.executable, Path) else Path(folder, "module.tar")
            if path is not program.executable:
                program.executable.export_library(str(path))
            session.upload(str(path), name := f"{uuid.uuid4().hex}{path.suffix}")
        self._vm = relax.VirtualMachine(session.load_module(name), self._device)
        self._weights = [tvm.runtime.tensor(tensor.numpy(), self._device) for tensor in program.weights]

    def resident(self, arrays: Tensors) -> Callable[[], Any]:
        inputs = (tvm.runtime.tensor(arrays[name], self._device) for name in self._program.inputs)
        self._vm.set_input("main", *inputs, *self._weights)
        return lambda: (self._vm.invoke_stateful("main"), self._device.sync())

    def run(self, arrays: Tensors) -> Tensors:
        self.resident(arrays)()
        return dict(zip(self._program.outputs, flat(self._vm.get_outputs("main")), strict=False))
