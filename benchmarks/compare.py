"""Compares our times in results that `python -m fused_optim.bench --json` wrote for two builds."""

import argparse
import json
from pathlib import Path

from fused_optim.bench._case import OURS
from fused_optim.bench._report import markdown


def best_times(files: list[Path]) -> dict[tuple[str, str], float]:
    """By case and workload. A disturbance only ever slows a run, so the best is the truest."""
    times: dict[tuple[str, str], list[float]] = {}
    for file in files:
        for row in json.loads(file.read_text())["rows"]:
            if OURS in row["ms"]:
                times.setdefault((row["case"], row["workload"]), []).append(row["ms"][OURS])
    return {key: min(each) for key, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--before", "--after"):
        parser.add_argument(name, nargs="+", type=Path, required=True, metavar="JSON")
    arguments = parser.parse_args()
    before, after = best_times(arguments.before), best_times(arguments.after)

    both = [key for key in before if key in after]
    workloads = list(dict.fromkeys(workload for _, workload in both))
    lines = [["change in time", *workloads]]
    for case in dict.fromkeys(case for case, _ in both):
        keys = [(case, workload) for workload in workloads]
        lines.append(
            [case, *(f"{after[k] / before[k] - 1:+.1%}" if k in both else "" for k in keys)]
        )
    print(markdown(lines))


if __name__ == "__main__":
    main()
