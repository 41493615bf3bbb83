"""Trains a Llama of 7 billion parameters, with float32 masters and moments, on one GPU.

It starts from random weights, and needs transformers, a GPU of 40 GB and 70 GB of host memory.
"""

import argparse
import contextlib
import statistics
import time
from pathlib import Path

import torch
from corpus import Corpus, python_reference
from tqdm import trange
from transformers import AutoModelForCausalLM, LlamaConfig

import fused_optim

SIZES = {
    "7b": {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32},
    "tiny": {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "vocab_size": 256,
    },
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=list(SIZES), default="7b")
    parser.add_argument("--optimizer", choices=["CPUAdamW", "FusedAdamW"], default="CPUAdamW")
    parser.add_argument("--after-backward", action="store_true", help="step() in the usual place")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=2048)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.context) < 1:
        parser.error("--steps, --batch and --context must be at least 1")
    if arguments.size != "tiny" and not fused_optim.device.is_cuda_available:
        parser.error("torch sees no GPU; --size tiny needs none")
    arguments.device = torch.device(fused_optim.device.get_device_name())
    try:
        text = python_reference() if arguments.text is None else arguments.text.read_bytes()
        arguments.corpus = Corpus(text, arguments.context - 1, arguments.device)
    except (OSError, ValueError) as error:
        parser.error(f"cannot train on {arguments.text}: {error}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES[arguments.size], use_cache=False)
    with arguments.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # transformers has renamed this method. Under either name it is non-reentrant.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()

    make = getattr(fused_optim, arguments.optimizer)
    optimizer = make(model.parameters(), lr=2e-5, master_weights=True)
    block = contextlib.nullcontext if arguments.after_backward else optimizer.step_in_backward

    generator = torch.Generator().manual_seed(0)
    losses, seconds = [], []
    for _ in (progress := trange(arguments.steps)):
        start = time.perf_counter()
        tokens = arguments.corpus.sample(arguments.batch, generator)
        loss = model(tokens, labels=tokens).loss
        with block():
            loss.backward()
        optimizer.step()  # after step_in_backward, this finds nothing to do
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    report = optimizer.memory_report()
    print(f"{report['elements'] / 1e9:.2f} G parameters, loss {losses[0]:.3f} to {losses[-1]:.3f}")
    print(f"{statistics.median(seconds):.2f} s an iteration; the first took {seconds[0]:.1f} s")
    for memory, size in report["by_memory"].items():
        print(f"{size / 1e9:.1f} GB of state in {memory} memory")
    if arguments.device.type == "cuda":
        print(f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB of GPU memory at the peak")


if __name__ == "__main__":
    main()
