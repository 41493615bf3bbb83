"""Plants a fault in one layer of a small GPT, and finds that layer from the step's statistics."""

import argparse
from pathlib import Path

import torch
from corpus import Corpus, python_reference
from gpt import GPT
from torch import Tensor

from fused_optim import FusedAdamW

LAYERS, WIDTH, CONTEXT, BATCH = 4, 64, 32, 16
STEPS, BAD_STEPS = 160, (100, 130)
KEYS = ("grad_norm", "update_norm", "weight_norm")

# By key and then by layer, from the input to the loss: the norm at each step.
Norms = dict[str, dict[str, Tensor]]


def train(faulty: int, skip_spikes: float | None) -> tuple[Norms, int]:
    """In the bad steps, one block's backward pass makes its gradient a thousand times too large."""
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, corpus = (
        GPT(LAYERS, WIDTH, CONTEXT).to(device),
        Corpus(python_reference(), CONTEXT, device),
    )
    optimizer = FusedAdamW(
        model.named_parameters(), lr=3e-3, statistics=True, skip_spikes=skip_spikes
    )
    tables = []
    model.blocks[faulty].mlp.register_full_backward_pre_hook(
        lambda _, grads: (1000 * grads[0],) if len(tables) in BAD_STEPS else None
    )
    for _ in range(STEPS):
        model(corpus.sample(BATCH, torch.default_generator)).backward()
        optimizer.step()
        optimizer.zero_grad()
        tables.append(optimizer.statistics())  # this does not wait for the GPU

    layers = [
        ".".join(name.split(".")[: 2 if "blocks" in name else 1]) for name in tables[0]["name"]
    ]
    norms: Norms = {}
    for key in KEYS:
        history = torch.stack([table[key] for table in tables]).cpu()
        norms[key] = {
            layer: history[:, [each == layer for each in layers]].norm(dim=1) for layer in layers
        }
    return norms, int(optimizer.skipped_steps)


def culprit(grad_norms: dict[str, Tensor]) -> tuple[str, list[int]]:
    """A bad gradient flows towards the input, so it started in the last layer that has it."""
    jumps = {
        layer: (norms > 30 * norms.median()).nonzero()[:, 0] for layer, norms in grad_norms.items()
    }
    layer = [layer for layer, steps in jumps.items() if len(steps)][-1]
    return layer, jumps[layer].tolist()


def plot(runs: dict[str, Norms], file: Path) -> None:
    from matplotlib import pyplot

    figure, rows = pyplot.subplots(
        len(runs), 3, figsize=(11, 5), sharex=True, sharey="col", layout="constrained"
    )
    for row, (title, norms) in zip(rows, runs.items(), strict=True):
        for axes, key in zip(row, KEYS, strict=True):
            for layer, values in norms[key].items():
                axes.semilogy(values.where(values > 0, torch.nan), label=layer, linewidth=1)
            axes.set(title=f"{key}, {title}")
    figure.supxlabel("step")
    figure.legend(*rows[0][0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--layer", type=int, choices=range(LAYERS), default=2, help="the block at fault"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them; needs matplotlib")
    arguments = parser.parse_args()

    unguarded, _ = train(arguments.layer, skip_spikes=None)
    layer, steps = culprit(unguarded["grad_norm"])
    print(f"The gradient jumps at steps {steps}, and the jump starts in {layer}")
    guarded, skipped = train(arguments.layer, skip_spikes=6.0)
    print(f"With skip_spikes=6, {skipped} steps are skipped")
    jolts = [float(each["update_norm"][layer][steps[0] :].max()) for each in (unguarded, guarded)]
    print(f"That layer's largest update is then {jolts[0]:.2g} without, and {jolts[1]:.2g} with")
    if arguments.plot:
        plot({"unguarded": unguarded, "skip_spikes=6": guarded}, arguments.plot)


if __name__ == "__main__":
    main()
