"""Trains a small GPT twice from one seed: with a fused-optim optimizer, and with torch's."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from corpus import Corpus, python_reference
from gpt import GPT
from tqdm import trange

import fused_optim

Named = Iterable[tuple[str, torch.Tensor]]
Make = Callable[[Named], torch.optim.Optimizer]


def optimizers(name: str, on_gpu: bool) -> list[Make]:
    """Ours, then the one to compare it with. Those that torch lacks meet AdamW."""
    our_adamw = fused_optim.FusedAdamW if on_gpu else fused_optim.CPUAdamW
    return {
        "adamw": [lambda p: our_adamw(p, lr=1e-3), lambda p: torch.optim.AdamW(p, lr=1e-3)],
        "sgd": [
            lambda p: fused_optim.FusedSGD(p, lr=0.03, momentum=0.9),
            lambda p: torch.optim.SGD(p, lr=0.03, momentum=0.9),
        ],
        "lamb": [
            lambda p: fused_optim.FusedLAMB(p, lr=1e-2),
            lambda p: torch.optim.AdamW(p, lr=1e-3),
        ],
        "lion": [
            lambda p: fused_optim.FusedLion(p, lr=2e-4),
            lambda p: torch.optim.AdamW(p, lr=1e-3),
        ],
        "muon": [muon, lambda p: torch.optim.AdamW(p, lr=1e-3)],
    }[name]


def muon(named: Named) -> torch.optim.Optimizer:
    """Muon for the matrices inside the blocks, and AdamW for the rest."""
    hidden, rest = [], []
    for name, param in named:
        (hidden if param.ndim == 2 and name.startswith("blocks.") else rest).append(param)
    groups = [{"params": hidden}, {"params": rest, "use_muon": False}]
    return fused_optim.FusedMuon(groups, lr=1e-3, adjust_lr_fn="match_rms_adamw")


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(make: Make, corpus: Corpus, layers: int, width: int, batch: int, steps: int) -> str:
    device = corpus.training.device
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0)
    model = GPT(layers, width, corpus.window - 1).to(device)
    optimizer = make(model.named_parameters())
    name = f"{type(optimizer).__module__.partition('.')[0]} {type(optimizer).__name__}"
    warmup = 1 + steps // 10
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, 1 - 0.9 * step / steps)
    )

    losses, seconds = [], []
    for _ in (progress := trange(steps, desc=name)):
        loss = model(corpus.sample(batch, generator))
        loss.backward()
        start = now(device)
        optimizer.step()
        seconds.append(now(device) - start)
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    with torch.no_grad():
        held_out = model(corpus.held_out_windows(at_most=256)).item()
    milliseconds = 1e3 * statistics.median(seconds)
    return f"{name:<24}{losses[0]:>12.4f}{losses[-1]:>12.4f}{held_out:>12.4f}{milliseconds:>12.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument(
        "--optimizer", choices=["adamw", "sgd", "lamb", "lion", "muon"], default="adamw"
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    on_gpu = fused_optim.device.is_cuda_available and not arguments.cpu
    device = torch.device("cuda" if on_gpu else "cpu")
    layers, width, context, batch = (6, 384, 128, 32) if on_gpu else (4, 128, 64, 16)
    try:
        corpus = Corpus(
            python_reference() if arguments.text is None else arguments.text.read_bytes(),
            context,
            device,
        )
    except (OSError, ValueError) as error:
        parser.error(f"cannot train on {arguments.text}: {error}")

    print(f"A GPT of {layers} layers and width {width}, on {device}")
    rows = [
        train(make, corpus, layers, width, batch, arguments.steps)
        for make in optimizers(arguments.optimizer, on_gpu)
    ]
    print(f"{'optimizer':<24}{'first loss':>12}{'last loss':>12}{'held-out':>12}{'ms a step':>12}")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
