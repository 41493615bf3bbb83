"""Trains the example GPT on a GPU in each precision mode, and compares the held-out losses."""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from corpus import Corpus, python_source
from gpt import GPT
from tqdm import tqdm

import fused_optim

BF16, INT8 = torch.bfloat16, torch.int8
MASTER, STOCHASTIC = {"master_weights": True}, {"stochastic_rounding": True}
# In this form Adafactor takes AdamW's learning rates.
ADAFACTOR = {"scale_parameter": False, "relative_step": False}
MODES: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "fp32": (torch.float32, {}),
    "fp32, int8 state": (torch.float32, {"state_dtype": INT8}),
    "plain bf16": (BF16, {"master_weights": False}),
    "bf16 + master": (BF16, MASTER),
    "bf16 + master, bf16 state": (BF16, {**MASTER, "state_dtype": BF16}),
    "bf16 + master, int8 state": (BF16, {**MASTER, "state_dtype": INT8}),
    "bf16 + master, int4 state": (BF16, {**MASTER, "state_dtype": "int4"}),
    "bf16 stochastic": (BF16, STOCHASTIC),
    "bf16 stochastic, bf16 state": (BF16, {**STOCHASTIC, "state_dtype": BF16}),
    "bf16 stochastic, int8 state": (BF16, {**STOCHASTIC, "state_dtype": INT8}),
    "bf16 stochastic, int4 state": (BF16, {**STOCHASTIC, "state_dtype": "int4"}),
    "fp16 + master": (torch.float16, MASTER),
    "Adafactor, fp32": (torch.float32, ADAFACTOR),
    "Adafactor, plain bf16": (BF16, {**ADAFACTOR, "master_weights": False}),
    "Adafactor, bf16 stochastic": (BF16, {**ADAFACTOR, **STOCHASTIC}),
}
LAYERS, WIDTH, CONTEXT, BATCH, PEAK_LR, POINTS = 6, 384, 128, 32, 6e-4, 10

# By mode, then by seed: "curve" (steps and held-out losses) and "bytes" (of state per parameter).
Results = dict[str, list[dict[str, Any]]]


def learning_rate(step: int, steps: int) -> float:
    cosine = 0.55 + 0.45 * math.cos(math.pi * step / steps)
    return PEAK_LR * min(20 * (step + 1) / steps, cosine)


def train(mode: str, seed: int, steps: int, corpus: Corpus) -> dict[str, Any]:
    dtype, options = MODES[mode]
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    model = GPT(LAYERS, WIDTH, CONTEXT).to("cuda", dtype)
    lr, batches = torch.zeros((), device="cuda"), corpus.sample(BATCH * steps, generator)
    cls = fused_optim.FusedAdafactor if "Adafactor" in mode else fused_optim.FusedAdamW
    optimizer = cls(
        model.parameters(), lr, weight_decay=0.1, max_grad_norm=1.0, seed=seed, **options
    )
    scaler = fused_optim.GradScaler(enabled=dtype == torch.float16)
    batch, held_out = batches[:BATCH].clone(), corpus.held_out_windows(at_most=1024)

    def take_step() -> None:
        optimizer.zero_grad()
        scaler.scale(model(batch)).backward()
        scaler.step(optimizer)
        scaler.update()

    # A model this small waits for Python, so after the first step a CUDA graph takes the rest.
    graph, curve = torch.cuda.CUDAGraph(), []
    for step, windows in enumerate(batches.split(BATCH)):
        lr.fill_(learning_rate(step, steps))
        batch.copy_(windows)
        if step == 0:
            take_step()
            with torch.cuda.graph(graph):
                take_step()
        else:
            graph.replay()
        if (steps - 1 - step) % max(1, steps // POINTS) == 0:
            with torch.no_grad():
                curve.append((step + 1, model(held_out).item()))
    return {"curve": curve, "bytes": optimizer.memory_report()["bytes_per_element"]}


def mean_curve(runs: list[dict[str, Any]]) -> torch.Tensor:
    return torch.tensor([run["curve"] for run in runs]).mean(0)


def print_table(results: Results) -> None:
    print("| mode | state, bytes per parameter | held-out loss | range over seeds | over fp32 |")
    print("|---|--:|--:|--:|--:|")
    baseline = float(mean_curve(results["fp32"])[-1, 1])
    for mode, runs in results.items():
        losses = [run["curve"][-1][1] for run in runs]
        mean, span = statistics.mean(losses), f"{min(losses):.4f} to {max(losses):.4f}"
        cells = mode, f"{runs[0]['bytes']:.2f}", f"{mean:.4f}", span, f"{mean / baseline - 1:+.2%}"
        print("|", " | ".join(cells), "|")


def plot(results: Results, file: Path) -> None:
    from matplotlib import pyplot

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
    baseline = mean_curve(results["fp32"])[:, 1]
    for mode, runs in results.items():
        steps, losses = mean_curve(runs).T
        left.plot(steps, losses, label=mode)
        right.plot(steps, 100 * (losses / baseline - 1))
    left.set(xlabel="step", ylabel="held-out loss, nats per byte (mean over seeds)")
    right.set(xlabel="step", ylabel="% above fp32")
    left.legend(fontsize="small")
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the curves here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them; needs matplotlib")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    if not fused_optim.device.is_cuda_available:
        parser.error("this needs a GPU, and torch sees none")

    torch.set_float32_matmul_precision("high")
    corpus = Corpus(python_source(), CONTEXT, torch.device("cuda"))
    print(f"{torch.cuda.get_device_name()}, {len(corpus.training) / 1e6:.1f} MB of training text")
    results: Results = {mode: [] for mode in MODES}
    for seed, mode in tqdm([(seed, mode) for seed in range(arguments.seeds) for mode in MODES]):
        results[mode].append(train(mode, seed, arguments.steps, corpus))
        if arguments.json:
            arguments.json.write_text(json.dumps(results))
    print_table(results)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
