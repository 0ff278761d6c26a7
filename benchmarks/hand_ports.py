"""Hand ports with 1 to 4 seeded mistakes each: how many does one default `compare` name, and whom does it blame?

python benchmarks/hand_ports.py [--first SEED] [--count N]
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from hand_written.trials import write_trial

import convcheck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=3600)
    parser.add_argument("--count", type=int, default=36)
    arguments = parser.parse_args()
    totals: dict[str, Counter[str]] = {}
    for seed in range(arguments.first, arguments.first + arguments.count):
        with tempfile.TemporaryDirectory() as name:
            trial = write_trial(seed, Path(name))
            check = convcheck.compare(f"{name}/source.py:build", against=f"{name}/port.py:build").checks[0]
        missed, innocent = trial.missed(check.culprits), trial.innocent(check.culprits)
        direction = " to ".join(trial.direction)
        print(seed, trial.network, direction, check.status, [slip.kind for slip in trial.slips], flush=True)
        if missed or innocent:
            print("  missed:", [slip.kind for slip in missed], "innocent:", sorted(innocent))
            print(*(f"  {culprit.message}" for culprit in check.culprits), sep="\n")
        counts = Counter(ports=1, mistakes=len(trial.slips), named=len(trial.slips) - len(missed))
        counts.update(innocent=len(innocent), findings=len(check.culprits))
        counts.update(proved=sum(culprit.proved for culprit in check.culprits))
        for row in (direction, "all"):
            totals.setdefault(row, Counter()).update(counts)
    columns = ("ports", "mistakes", "named", "innocent", "findings", "proved")
    print(f"\n| Direction | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in sorted(totals, key=lambda row: row == "all"):
        print(f"| {row} | {' | '.join(str(totals[row][column]) for column in columns)} |")


if __name__ == "__main__":
    main()
