"""Running a compiled module on another machine, over TVM's RPC."""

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

from .machine import Program, flatten_results


@dataclass(frozen=True)
class Board:
    """A remote machine: an RPC server, or the device that a tracker has under `key`."""

    host: str
    port: int
    key: str
    is_tracker: bool

    def __str__(self) -> str:
        address = f"{self.host}:{self.port}"
        return f"'{self.key}' of the tracker at {address}" if self.is_tracker else address


@functools.cache
def connect(board: Board) -> Any:
    """Open an RPC session. A server accepts one connection at a time, so all builds of a worker share the session."""
    try:
        if not board.is_tracker:
            return rpc.connect(board.host, board.port, board.key)
        tracker = rpc.connect_tracker(board.host, board.port)
        servers = tracker.summary()["server_info"]
        if not any(server["key"].removeprefix("server:") == board.key for server in servers):
            raise Unavailable(
                f"no device is registered as {board}. Start python -m tvm.exec.rpc_server --tracker --key on it"
            )
        return tracker.request(board.key)
    except (OSError, RuntimeError) as error:
        raise Unavailable(
            f"cannot reach {board} ({brief(error)}). Start python -m tvm.exec.rpc_server there, and check its key"
        ) from error


def query_cpu(board: Board) -> tvm.target.Target:
    """Ask the board for its CPU. Raise `Unavailable` if it cannot answer, as when it has only TVM's runtime."""
    try:
        session = connect(board)
        triple = str(session.get_function("target.llvm_get_system_triple")())
        cpu = str(session.get_function("target.llvm_get_system_cpu")())
    except (AttributeError, RuntimeError, ValueError):
        raise Unavailable(
            f"{board} does not say what its CPU is. Name it, as in relax:mtriple=aarch64-linux-gnu"
        ) from None
    return tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu})


class RemoteMachine:
    """A virtual machine on a board, with a program loaded.

    The library and the weights are uploaded once. The board links the object files, so no toolchain is needed here.
    """

    def __init__(self, program: Program, board: Board) -> None:
        session = connect(board)
        self._program = program
        self._device = session.device(program.device_type)
        if not self._device.exist:
            raise Unavailable(f"{board} has no {program.target_kind} device")
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(program.executable, Path):
                path = program.executable
            else:
                path = Path(folder, "module.tar")
                program.executable.export_library(str(path))
            remote_name = f"{uuid.uuid4().hex}{path.suffix}"
            session.upload(str(path), remote_name)
        self._vm = relax.VirtualMachine(session.load_module(remote_name), self._device)
        self._weights = [tvm.runtime.tensor(tensor.numpy(), self._device) for tensor in program.weights]

    def resident(self, arrays: Tensors) -> Callable[[], None]:
        """Upload the inputs. Return a function that runs the program on them, with no transfers."""
        inputs = [tvm.runtime.tensor(arrays[name], self._device) for name in self._program.inputs]
        self._vm.set_input("main", *inputs, *self._weights)
        return self._invoke

    def run(self, arrays: Tensors) -> Tensors:
        self.resident(arrays)()
        results = flatten_results(self._vm.get_outputs("main"))
        return dict(zip(self._program.outputs, results, strict=False))

    def _invoke(self) -> None:
        self._vm.invoke_stateful("main")
        self._device.sync()
