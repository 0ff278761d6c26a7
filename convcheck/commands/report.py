"""`report`: read a saved run, and compare it with an earlier one."""

import dataclasses

from convcheck.commands.options import Location
from convcheck.judge.regressions import regressions
from convcheck.results import Baseline, Report
from convcheck.stored import read_report


def report(path: Location, baseline: Location | None = None, *, out: Location | None = None) -> Report:
    """Read a saved report. With `out`, write its pages there.

    With `baseline`, the result's `baseline.worse` lists what has got worse since that report.
    """
    saved = read_report(path)
    if baseline is not None:
        worse = tuple(regressions(read_report(baseline), saved))
        saved = dataclasses.replace(saved, baseline=Baseline(str(baseline), worse))
    if out is not None:
        saved.save_pages(out)
    return saved
