"""The peak memory of a convcheck command, summed over all its processes."""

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
    """The peak of all processes together, in bytes. A page that several processes share counts once."""
    main_peak: int
    """The peak of the main process alone, in bytes."""


def measure(*arguments: object) -> Footprint:
    """Run `convcheck` with these arguments, and sample its memory twice a second."""
    peak = 0
    main_peak = 0
    with subprocess.Popen([sys.executable, "-m", "convcheck", *map(str, arguments)], stdout=sys.stderr) as command:
        while command.poll() is None:
            with contextlib.suppress(psutil.Error):
                main = psutil.Process(command.pid)
                sizes = [process.memory_full_info().pss for process in (main, *main.children(recursive=True))]
                peak = max(peak, sum(sizes))
                main_peak = max(main_peak, sizes[0])
            time.sleep(0.5)
    return Footprint(command.returncode, peak, main_peak)
