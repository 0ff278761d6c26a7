"""`report`: a saved run again, alone or against an earlier one."""

import dataclasses

from convcheck.commands.options import Location
from convcheck.judge.regressions import regressions
from convcheck.results import Baseline, Report
from convcheck.stored import read_report


def report(path: Location, baseline: Location | None = None, *, out: Location | None = None) -> Report:
    """With `baseline`, `report.baseline.worse` lists what has got worse. With `out`, its pages are written there."""
    saved = read_report(path)
    if baseline is not None:
        saved = dataclasses.replace(
            saved, baseline=Baseline(str(baseline), tuple(regressions(read_report(baseline), saved)))
        )
    if out is not None:
        saved.save_pages(out)
    return saved
