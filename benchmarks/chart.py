"""The README's chart."""

from pathlib import Path

import matplotlib.pyplot as plt
from page import Table

# A title, and its table's key and column.
PANELS = [
    ("AdamW, LoRA on Llama 3 8B", "cuda/adamw", "lora8b"),
    ("Clip + AdamW, GPT-2", "cuda/clip-adamw", "gpt2"),
    ("AdamW, ResNet-50", "cpu/adamw", "resnet50"),
    ("Offload, standard recipe, Llama 3.2 1B", "offload/recipe", "ms"),
]


def draw(tables: dict[str, Table], file: Path) -> None:
    figure, axes = plt.subplots(2, 2, figsize=(11.5, 5), layout="constrained", height_ratios=[1, 2])
    for panel, (title, key, column) in zip(axes.flat, PANELS, strict=True):
        times = tables[key].ms(column)
        colours = ["#d9541e" if name.startswith("ours") else "#9aa4ad" for name in times]
        panel.bar_label(
            panel.barh(list(times), list(times.values()), color=colours), fmt="%g ms", padding=3
        )
        panel.set_title(
            f"{title}\n{tables[key].hardware}", loc="left", fontsize=10, fontweight="bold"
        )
        panel.set(xticks=[], xlim=(0, 1.25 * max(times.values())))
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=110)
