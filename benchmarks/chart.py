"""Draws the README's chart, docs/speed.png, from the tables of docs/benchmarks.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
STEPS, TRAINING = "Steps on an H200", "Training on an H200"
# A title, and its table's section, first cell and column.
PANELS = [
    ("AdamW, LoRA on Llama 3 8B, H200", STEPS, "AdamW, ms", "lora8b"),
    ("Clip + AdamW, GPT-2, H200", STEPS, "clip + AdamW, ms", "gpt2"),
    ("AdamW, ResNet-50, 16 Xeon cores", TRAINING, "AdamW, ms", "resnet50"),
    ("Offload, standard recipe, Llama 3.2 1B, H200", "Offload", "standard recipe", "ms"),
]


def read_column(section: str, corner: str, column: str) -> dict[str, float]:
    text = (DOCS / "benchmarks.md").read_text(encoding="utf-8").partition(f"\n## {section}\n")[2]
    table = text[text.index(f"| {corner} |") :].partition("\n\n")[0].replace("**", "")
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    cells = {row[0]: row[header.index(column)] for row in rows}
    return {name: float(cell) for name, cell in cells.items() if cell[-1:].isdecimal()}


def main() -> None:
    figure, axes = plt.subplots(
        2, 2, figsize=(11.5, 4.6), layout="constrained", height_ratios=[1, 2]
    )
    for panel, (title, *place) in zip(axes.flat, PANELS, strict=True):
        times = read_column(*place)
        colours = ["#d9541e" if name.startswith("ours") else "#9aa4ad" for name in times]
        panel.bar_label(
            panel.barh(list(times), list(times.values()), color=colours), fmt="%g ms", padding=3
        )
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.set(xticks=[], xlim=(0, 1.25 * max(times.values())))
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
