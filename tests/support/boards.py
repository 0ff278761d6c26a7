"""A real TVM RPC server, and a tracker, on the loopback address."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

SERVER = """
import logging, sys, time
sys.modules["torch"] = None
from tvm import relax
from tvm.rpc import server, tracker
logging.basicConfig(level=logging.INFO)
port, options = int(sys.argv[1]), {}
if sys.argv[2] == "True":
    hub = tracker.PopenTrackerServerState("127.0.0.1", port, port + 1, silent=True)
    options, port = {"tracker_addr": ("127.0.0.1", port), "key": "board"}, int(sys.argv[3])
board = server.PopenRPCServerState("127.0.0.1", port, port + 1, **options)
time.sleep(1 if options else 0)
print("ready", flush=True)
time.sleep(900)
"""


@dataclass
class Board:
    process: subprocess.Popen
    port: int
    spec: str
    log: Path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextlib.contextmanager
def serving(with_tracker, port=None):
    port, log = port or free_port(), Path(f"{uuid.uuid4().hex}.log")
    command = [sys.executable, "-c", SERVER, str(port), str(with_tracker), str(free_port())]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, start_new_session=True) as process,
    ):
        try:
            assert process.stdout.readline() == b"ready\n", log.read_text()
            yield Board(
                process,
                port,
                f'relax:tracker="127.0.0.1:{port}":key=board' if with_tracker else f"relax:host=127.0.0.1:port={port}",
                log,
            )
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
