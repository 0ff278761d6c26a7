"""Backends that misbehave, given to convcheck as `unruly.py:Class`."""

import ctypes
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from convcheck.plugins import Accelerator, Backend, Build
from convcheck.run import evaluators


class Segfault(Backend):
    def build(self, graph):
        return Build(lambda inputs: ctypes.string_at(0))


@dataclass(frozen=True)
class Hang(Backend):
    """Hangs in native code that holds the GIL, with a child process of its own if asked."""

    pids: str = ""
    child: bool = False

    def build(self, graph):
        pids = [os.getpid()]
        if self.child:
            pids.append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]).pid)
        if self.pids:
            Path(f"{self.pids}.draft").write_text(" ".join(map(str, pids)))
            Path(f"{self.pids}.draft").rename(self.pids)
        ctypes.PyDLL(None).sleep(300)


class Raise(Backend):
    def build(self, graph):
        print("chatter from a framework")
        os.write(2, b"chatter from native code\n")
        raise RuntimeError("no kernel\nand a page of detail")


@dataclass(frozen=True)
class DieLater(Backend):
    """Answers twice, rightly or wrongly, and then exits."""

    wrong: bool = False

    def build(self, graph):
        run, calls = evaluators.first().build(graph).run, []

        def flaky(inputs):
            calls.append(None)
            if len(calls) > 2:
                os._exit(7)
            return {name: array + self.wrong for name, array in run(inputs).items()}

        return Build(flaky)


class Glutton(Backend):
    def build(self, graph):
        hoard = b"x" * (600 << 20)
        time.sleep(300)
        return hoard


@dataclass(frozen=True)
class Products(Accelerator):
    """Takes matrix products, and gives results of the wrong shape if asked."""

    squeeze: bool = False

    def declines(self, node):
        return None if node.op_type == "MatMul" else "it only multiplies"

    def build_region(self, region):
        run = evaluators.first().build(region).run
        return lambda inputs: {name: y.squeeze() if self.squeeze else y for name, y in run(inputs).items()}
