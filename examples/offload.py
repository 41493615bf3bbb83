"""Trains a model of Llama 3 8B's shape in 22 GiB of a GPU, with the standard recipe.

The recipe is bfloat16 weights with masters, clipping and accumulation. The model starts from random
weights, and needs transformers. The host needs 50 GB for 8-bit moments, and 97 GB for float32 ones.
"""

import argparse
import resource
import statistics
import time
from pathlib import Path

import torch
from corpus import Corpus, add_text_options, read_text
from tqdm import trange
from transformers import AutoModelForCausalLM, LlamaConfig

import fused_optim

SIZES = {
    "8b": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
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
    parser.add_argument("--size", choices=list(SIZES), default="8b")
    parser.add_argument(
        "--optimizer",
        choices=["CPUAdamW", "FusedAdamW"],
        default="CPUAdamW",
        help="FusedAdamW offloads nothing",
    )
    parser.add_argument("--after-backward", action="store_true", help="keep gradients on the GPU")
    parser.add_argument("--state-dtype", choices=["int8", "bfloat16", "float32"], default="int8")
    parser.add_argument("--state-dir", type=Path, help="keep the state in files in this folder")
    parser.add_argument("--gpu-gib", type=float, default=22, help="a cap on the GPU's memory")
    add_text_options(parser)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=1, help="sequences in a micro-batch")
    parser.add_argument("--accumulate", type=int, default=4, help="micro-batches in a step")
    parser.add_argument("--context", type=int, default=2048)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.accumulate, arguments.context) < 1:
        parser.error("--steps, --batch, --accumulate and --context must be at least 1")
    if not arguments.gpu_gib > 0:
        parser.error("--gpu-gib must be positive")
    if arguments.size != "tiny" and not fused_optim.device.is_cuda_available:
        parser.error("torch sees no GPU; --size tiny needs none")
    arguments.device = torch.device(fused_optim.device.get_device_name())
    text = read_text(parser, arguments).encode()
    try:
        arguments.corpus = Corpus(text, arguments.context - 1, arguments.device)
    except ValueError as error:
        parser.error(f"cannot train on {arguments.text}: {error}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    on_gpu = arguments.device.type == "cuda"
    if on_gpu:
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(arguments.gpu_gib * 2**30 / total, 1.0))
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES[arguments.size], use_cache=False)
    with arguments.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # transformers has renamed this method. Under either name it is non-reentrant.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()

    offload = fused_optim.Offload(not arguments.after_backward, state_dir=arguments.state_dir)
    optimizer = fused_optim.FusedAdamW(
        model.parameters(),
        lr=2e-5,
        state_dtype=arguments.state_dtype,
        max_grad_norm=1.0,
        offload=None if arguments.optimizer == "FusedAdamW" else offload,
    )

    generator = torch.Generator().manual_seed(0)
    losses, seconds = [], []
    for _ in (progress := trange(arguments.steps)):
        start, total_loss = time.perf_counter(), torch.zeros((), device=arguments.device)
        for _ in range(arguments.accumulate):
            tokens = arguments.corpus.sample(arguments.batch, generator)
            loss = model(tokens, labels=tokens).loss / arguments.accumulate
            loss.backward()
            total_loss += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total_loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    report, usual = optimizer.memory_report(), statistics.median(seconds)
    rate = arguments.accumulate * arguments.batch * arguments.context / usual
    print(f"{report['elements'] / 1e9:.2f} G parameters, loss {losses[0]:.3f} to {losses[-1]:.3f}")
    print(
        f"{rate:.0f} tokens a second; a step takes {usual:.2f} s, and the first {seconds[0]:.1f} s"
    )
    for memory, size in report["by_memory"].items():
        print(f"{size / 1e9:.1f} GB of state and gradients in {memory} memory")
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{peak / 1e9:.1f} GB of host memory at the peak, for the whole process")
    if on_gpu:
        used, held = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(f"{used / 2**30:.1f} GiB of GPU memory at the peak, of {held / 2**30:.1f} reserved")


if __name__ == "__main__":
    main()
