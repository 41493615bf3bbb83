"""Times offload on Llama models in bfloat16, beside the peers that are installed."""

import argparse
import functools
import re
from collections.abc import Callable, Iterator

import torch
from tqdm import tqdm

from .._runtime import machine
from . import _offload_iterations, _offload_steps, _report, _timing
from ._offload_peers import is_installed
from ._results import Results, add_json_option

_OF_ITERATIONS: dict[str, Callable[[int, re.Pattern[str]], Iterator[list[str]]]] = {
    "recipe": _offload_iterations.standard_recipe,
    "iteration": _offload_iterations.one_batch,
    "weights": functools.partial(_offload_iterations.weights_on_the_host, 4),
    "weights-one-batch": functools.partial(_offload_iterations.weights_on_the_host, 1),
}
_OF_STEPS = {"step": _offload_steps.routes, "optimizers": _offload_steps.other_optimizers}
_TABLES = [*_OF_ITERATIONS, *_OF_STEPS]
_PACKAGES = ("transformers", "deepspeed", "torchao", "trainstream")


def main() -> None:
    parser = argparse.ArgumentParser("python -m fused_optim.bench.offload", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=_TABLES)
    parser.add_argument(
        "--rows",
        default="",
        metavar="REGEX",
        help="in the tables of whole iterations, time only the rows whose names match",
    )
    parser.add_argument("--repeats", type=int, default=5, help="timed calls of each contender")
    add_json_option(parser)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    try:
        wanted = re.compile(arguments.rows)
    except re.error as error:
        parser.error(f"--rows is no regular expression: {error}")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if _OF_ITERATIONS.keys() & set(arguments.tables) and not is_installed("transformers"):
        parser.error("the tables of whole iterations need a model: pip install transformers")

    cpu, gpu = torch.device("cpu"), torch.device("cuda", 0)
    host, link = _timing.bandwidth(cpu, 0.3) / 1e9, 1e-9 / _timing.link_seconds(gpu, 0.3, 1, 1)
    facts = (
        f"`--repeats {arguments.repeats}`, {machine.describe(cpu)}, host memory {host:.0f} GB/s, "
        f"PCIe {link:.0f} GB/s each way at once"
    )
    results = Results(machine.describe(gpu), facts, arguments.json)
    for name in arguments.tables:
        if name in _OF_ITERATIONS:
            table = _OF_ITERATIONS[name](arguments.repeats, wanted)
        else:
            table = _OF_STEPS[name](arguments.repeats)
        rows: list[list[str]] = []
        try:
            for row in tqdm(table, desc=name, leave=False):
                rows.append(row)
        finally:  # a peer that fails does not take the other rows with it
            results.add(f"offload/{name}", _report.markdown(rows), _PACKAGES)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
