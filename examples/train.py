"""Trains a small GPT twice from one seed: with a fused-optim optimizer, and with its peer."""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from corpus import Corpus, add_text_options, read_text
from gpt import GPT
from tqdm import trange

import fused_optim

Optimizers = list[torch.optim.Optimizer]
Make = Callable[[GPT], Optimizers]
MUON: dict[str, Any] = {"lr": 0.01, "weight_decay": 0.01}
# Polar Express with dion's margin of safety, which is narrower than that of "polar_express".
DIONS_ROUNDS = [
    (7.9966, -21.1865, 14.3819),
    (4.0429, -2.8089, 0.5000),
    (3.8917, -2.7725, 0.5061),
    (3.2858, -2.3681, 0.4645),
    (2.3465, -1.7098, 0.4232),
]


def contenders(name: str, on_gpu: bool) -> list[Make]:
    """Ours, then what to compare it with. Those that torch lacks meet AdamW."""

    def of_all(cls: Callable[..., torch.optim.Optimizer], **options: float) -> Make:
        return lambda model: [cls(model.parameters(), **options)]

    our_adamw = fused_optim.FusedAdamW if on_gpu else fused_optim.CPUAdamW
    torchs_adamw = of_all(torch.optim.AdamW, lr=1e-3)
    return {
        "adamw": [of_all(our_adamw, lr=1e-3), torchs_adamw],
        "sgd": [of_all(c, lr=0.03, momentum=0.9) for c in (fused_optim.FusedSGD, torch.optim.SGD)],
        "lamb": [of_all(fused_optim.FusedLAMB, lr=1e-2), torchs_adamw],
        "lion": [of_all(fused_optim.FusedLion, lr=2e-4), torchs_adamw],
        "muon": [our_muon, torchs_muon],
        "normuon": [our_normuon, dions_normuon],
    }[name]


def our_muon(model: GPT) -> Optimizers:
    return [fused_optim.FusedMuon(fused_optim.muon_groups(model, lr=1e-3), **MUON)]


def torchs_muon(model: GPT) -> Optimizers:
    hidden, *rest = fused_optim.muon_groups(model)
    adamw = torch.optim.AdamW(rest, 1e-3, (0.9, 0.95), weight_decay=MUON["weight_decay"])
    return [torch.optim.Muon(hidden["params"], **MUON), adamw]


def our_normuon(model: GPT) -> Optimizers:
    as_in_dion = {"ns_coefficients": DIONS_ROUNDS, "adjust_lr_fn": "spectral_unclamped"}
    groups = fused_optim.muon_groups(model, lr=1e-3)
    options = {"beta2": 0.95, "cautious_weight_decay": True, **as_in_dion, **MUON}
    return [fused_optim.FusedMuon(groups, **options)]


def dions_normuon(model: GPT) -> Optimizers:
    import dion

    hidden, *rest = fused_optim.muon_groups(model, lr=1e-3)
    groups = [{"params": hidden["params"]}, *({**group, "algorithm": "adamw"} for group in rest)]
    return [dion.NorMuon(groups, nesterov=True, cautious_wd=True, **MUON)]


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(
    make: Make, corpus: Corpus, layers: int, width: int, batch: int, steps: int, seed: int
) -> str:
    device = corpus.training.device
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    model = GPT(layers, width, corpus.window - 1).to(device)
    optimizers = make(model)
    name = f"{type(optimizers[0]).__module__.partition('.')[0]} {type(optimizers[0]).__name__}"
    warmup = 1 + steps // 10
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warmup, 1 - 0.9 * step / steps)
        )
        for optimizer in optimizers
    ]

    losses, seconds = [], []
    for _ in (progress := trange(steps, desc=name)):
        loss = model(corpus.sample(batch, generator))
        loss.backward()
        start = now(device)
        for optimizer in optimizers:
            optimizer.step()
        seconds.append(now(device) - start)
        model.zero_grad()
        for schedule in schedules:
            schedule.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    with torch.no_grad():
        held_out = model(corpus.held_out_windows(at_most=256)).item()
    milliseconds = 1e3 * statistics.median(seconds)
    return f"{name:<24}{losses[0]:>12.4f}{losses[-1]:>12.4f}{held_out:>12.4f}{milliseconds:>12.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_text_options(parser)
    parser.add_argument(
        "--optimizer", choices=["adamw", "sgd", "lamb", "lion", "muon", "normuon"], default="adamw"
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.optimizer == "normuon" and not importlib.util.find_spec("dion"):
        parser.error("normuon is compared with dion: install it from github.com/microsoft/dion")

    on_gpu = fused_optim.device.is_cuda_available and not arguments.cpu
    device = torch.device("cuda" if on_gpu else "cpu")
    layers, width, context, batch = (6, 384, 128, 32) if on_gpu else (4, 128, 64, 16)
    text = read_text(parser, arguments).encode()
    try:
        corpus = Corpus(text, context, device)
    except ValueError as error:
        parser.error(f"cannot train on {arguments.text}: {error}")

    print(f"A GPT of {layers} layers and width {width}, on {device}")
    rows = [
        train(make, corpus, layers, width, batch, arguments.steps, arguments.seed)
        for make in contenders(arguments.optimizer, on_gpu)
    ]
    print(f"{'optimizer':<24}{'first loss':>12}{'last loss':>12}{'held-out':>12}{'ms a step':>12}")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
