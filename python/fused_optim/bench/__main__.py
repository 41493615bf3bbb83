"""Times fused-optim beside torch, and beside the other libraries that are installed."""

import argparse
import importlib.util
import sys

import torch
from tqdm import tqdm

from .._runtime import machine
from . import _report, _timing
from ._case import OURS
from ._cases import CASES
from ._results import Results, add_json_option
from ._run import Runner, WrongResult
from ._workloads import USUAL_WORKLOADS, WORKLOADS


def _parse_arguments() -> argparse.Namespace:
    peers = list(dict.fromkeys(n for case in CASES.values() for n in case.contenders if n != OURS))
    parser = argparse.ArgumentParser(prog="python -m fused_optim.bench", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda, if there is one")
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=list(CASES),
        default=[name for name, case in CASES.items() if case.by_default],
        metavar="CASE",
        help="any of: %(choices)s",
    )
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=USUAL_WORKLOADS)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="default: all")
    parser.add_argument("--threads", type=int, help="CPU threads; default: torch's")
    parser.add_argument("--seconds", type=float, default=0.5, help="to time each contender for")
    add_json_option(parser)
    arguments = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    if arguments.device == "cuda" and not has_gpu:
        parser.error("--device cuda: torch sees no GPU")
    if arguments.threads is not None and arguments.threads < 1:
        parser.error("--threads must be at least 1")
    arguments.device = torch.device(arguments.device or ("cuda" if has_gpu else "cpu"))
    return arguments


def _is_installed(peer: str) -> bool:
    return (
        peer in ("built-in", "unsharded", "unmeasured")
        or importlib.util.find_spec(peer.split()[0]) is not None
    )


def main() -> None:
    arguments = _parse_arguments()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    device = arguments.device
    wanted = {OURS, *filter(_is_installed, arguments.peers)}
    bandwidth = _timing.bandwidth(device, arguments.seconds)

    runner = Runner(device, arguments.seconds, bandwidth, wanted)
    facts = f"`--seconds {arguments.seconds}`, roof {bandwidth / 1e9:.0f} GB/s"
    records: list[dict[str, object]] = []
    data = {"torch": torch.__version__, "roof_bytes_per_second": bandwidth, "rows": records}
    results = Results(machine.describe(device), facts, arguments.json, **data)
    for name in arguments.cases:
        workloads = tqdm(arguments.workloads, desc=name, leave=False)
        try:
            rows = [runner.run(CASES[name], workload) for workload in workloads]
        except WrongResult as error:
            sys.exit(f"The benchmark stopped: {error}")
        packages = {peer.split()[0] for row in rows for peer in row.times}
        records += (row.as_record() for row in rows)
        results.add(f"{device.type}/{name}", _report.table(rows), sorted(packages))
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
