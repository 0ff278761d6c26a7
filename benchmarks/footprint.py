"""The memory that a command takes, over all its processes."""

import contextlib
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Footprint:
    status: int
    peak: int
    """Bytes. A page that several processes share counts once."""
    own_peak: int


def measure(*arguments: object) -> Footprint:
    peak = own_peak = 0
    with subprocess.Popen([sys.executable, "-m", "convcheck", *map(str, arguments)], stdout=sys.stderr) as command:
        while command.poll() is None:
            with contextlib.suppress(psutil.Error):
                own = psutil.Process(command.pid)
                sizes = [process.memory_full_info().pss for process in (own, *own.children(recursive=True))]
                peak, own_peak = max(peak, sum(sizes)), max(own_peak, sizes[0])
            time.sleep(0.5)
    return Footprint(command.returncode, peak, own_peak)
