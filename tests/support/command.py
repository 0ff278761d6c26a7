"""The command line, in this process or in one of its own."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CONVCHECK = str(Path(sys.executable).with_name("convcheck"))
UNRULY = Path(__file__).with_name("unruly.py")


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def report(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(Path("convcheck-out/report.json").read_text(), parse_constant=refuse)

    @property
    def checks(self):
        return {check["name"]: check for check in self.report["checks"]}

    @property
    def statuses(self):
        return {name: check["status"] for name, check in self.checks.items()}

    def assert_refused(self, *words):
        assert self.status == 2, self
        assert len(self.err.splitlines()) == 1, self.err
        assert not self.out
        for word in words:
            assert word in self.err


def run_reproducer(folder):
    """Its exit status, in a Python where convcheck cannot be imported."""
    Path("blocked").mkdir(exist_ok=True)
    Path("blocked/sitecustomize.py").write_text("import sys; sys.modules['convcheck'] = None")
    command = [sys.executable, str(Path("convcheck-out", folder, "repro.py"))]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": "blocked"}, capture_output=True, text=True)
    assert ("MISMATCH" in done.stdout) == (done.returncode == 1), done
    return done.returncode
