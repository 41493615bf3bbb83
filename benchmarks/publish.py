"""Brings the benchmark's page, the README's figures and its chart up to date from --json files."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from page import REGION, ROOT, Table, tables_of

from fused_optim.bench._report import markdown

PAGE, README = ROOT / "docs/benchmarks.md", ROOT / "README.md"
WORKLOADS = {"lora8b": "LoRA on Llama 3 8B", "gpt2": "GPT-2", "llama1b": "Llama 3.2 1B"}
STEPS = {
    "cuda/adamw": "AdamW",
    "cuda/clip-adamw": "clipping and AdamW",
    "cuda/master-int8": "AdamW with 8-bit state",
    "cuda/adafactor-stochastic": "Adafactor",
    "cuda/muon": "Muon",
    "cuda/prodigy": "Prodigy",
    "cpu/adamw": "AdamW on a CPU",
}
# Each with its table, its row and the peer's column.
LOOPS = {
    "Llama 3.2 1B in a Trainer, beside torch fused": (
        "trainer/llama1b",
        "Trainer: iteration",
        "torch fused",
    ),
    "LoRA on Llama 3 8B in a Trainer, beside torch fused": (
        "trainer/lora8b",
        "Trainer: iteration",
        "torch fused",
    ),
    "LoRA on Llama 3 8B with Prodigy, beside prodigyopt": (
        "trainer/published",
        "Prodigy: iteration",
        "the original",
    ),
}


def with_results(page: str, runs: list[dict[str, Any]]) -> str:
    """Replaces each region that the runs have a table for. A later run overrules an earlier one."""

    def replaced(region: re.Match[str]) -> str:
        keys = region["keys"].split()
        run = next((run for run in reversed(runs) if run["tables"].keys() & keys), None)
        if run is None:
            return region[0]
        if missing := [key for key in keys if key not in run["tables"]]:
            raise ValueError(f"one run must measure all of {keys}, but the last lacks {missing}")
        tables = [run["tables"][key] for key in keys]
        releases = {f"{name} {at}" for table in tables for name, at in table["releases"].items()}
        heading = f"**{run['hardware']}**: {', '.join([run['facts'], *sorted(releases)])}."
        body = "\n\n".join([heading, *(table["markdown"] for table in tables)])
        return f"{region['keys']} -->\n{body}\n\n"

    return REGION.sub(replaced, page)


def steps(tables: dict[str, Table]) -> list[list[str]]:
    lines = [["the step alone", *WORKLOADS.values(), "peers", "hardware"]]
    for key, title in STEPS.items():
        hardware, cells = tables[key]
        peers = dict.fromkeys(name.split()[0] for name in tables[key].ms("gpt2") if name != "ours")
        speedups = [cells["speed-up"].get(workload, "") for workload in WORKLOADS]
        lines.append([title, *speedups, ", ".join(peers), hardware])
    return lines


def iterations(tables: dict[str, Table]) -> list[list[str]]:
    lines = [["a whole iteration", "peer, ms", "ours, ms", "speed-up", "hardware"]]
    for title, (key, row, peer) in LOOPS.items():
        times = [f"{tables[key].ms(column)[row]:.0f}" for column in (peer, "ours")]
        lines.append([title, *times, tables[key].cells[row]["speed-up"], tables[key].hardware])
    recipe = tables["offload/recipe"]
    peer_ms = min(ms for row, ms in recipe.ms("ms").items() if row.startswith("DeepSpeed"))
    for mode in ("state", "gradients"):
        ours = recipe.cells[f'ours, "{mode}"']
        title = f'Llama 3.2 1B with `offload="{mode}"`, beside DeepSpeed\'s fastest offload'
        lines.append([title, f"{peer_ms:.0f}", ours["ms"], ours["speed-up"], recipe.hardware])
    return lines


def with_headlines(readme: str, tables: dict[str, Table]) -> str:
    def replaced(region: re.Match[str]) -> str:
        lines = {"steps": steps, "iterations": iterations}[region["keys"]](tables)
        return f"{region['keys']} -->\n\n{markdown(lines)}\n\n"

    return REGION.sub(replaced, readme)


def main() -> None:
    from chart import draw  # which alone needs matplotlib

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="JSON")
    try:
        runs = [json.loads(file.read_bytes()) for file in parser.parse_args().files]
        page = with_results(PAGE.read_text(encoding="utf-8"), runs)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tables = tables_of(page)
    readme = with_headlines(README.read_text(encoding="utf-8"), tables)
    draw(tables, ROOT / "docs/speed.png")
    PAGE.write_text(page, encoding="utf-8")
    README.write_text(readme, encoding="utf-8")
    if left_out := sorted({key for run in runs for key in run["tables"]} - tables.keys()):
        print(f"The page has no place for {', '.join(left_out)}.")


if __name__ == "__main__":
    main()
