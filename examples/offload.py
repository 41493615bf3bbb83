"""Trains a large Llama from random weights under a cap on the GPU's memory. It needs transformers.

    --size 8b --offload gradients --gpu-gib 22
    --size 14b --offload weights --gpu-gib 12 --stochastic-rounding
    --size 32b --offload weights --gpu-gib 12 --lora 16

The recipe is bfloat16 weights, clipping, accumulation and activation checkpointing.
"""

import argparse
import resource
import statistics
import time
from pathlib import Path

import torch
from corpus import Corpus, add_text_options, read_text
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from tqdm import trange
from transformers import AutoModelForCausalLM, LlamaConfig

import fused_optim

# The width, the hidden size, the layers, the heads and the vocabulary.
SIZES = {
    "tiny": (128, 256, 2, 8, 256),
    "8b": (4096, 14336, 32, 32, 128256),
    "14b": (5120, 13824, 48, 40, 152064),
    "32b": (5120, 27648, 64, 40, 152064),
}
TOKENS_AT_ONCE = 1024


class WithLoss(torch.nn.Module):
    """It computes the loss in chunks, since the logits of a whole batch would fill the GPU."""

    def __init__(self, llama: torch.nn.Module) -> None:
        super().__init__()
        self.body, self.head = llama.model, llama.lm_head

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.body(tokens).last_hidden_state[:, :-1].flatten(0, 1)
        targets, weight = tokens[:, 1:].flatten(), self.head.weight

        def loss_of(rows: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
            logits = functional.linear(rows, weight).float()
            return functional.cross_entropy(logits, expected, reduction="sum")

        chunks = zip(hidden.split(TOKENS_AT_ONCE), targets.split(TOKENS_AT_ONCE), strict=True)
        return sum(checkpoint(loss_of, *each, use_reentrant=False) for each in chunks) / len(
            targets
        )


def random_llama(size: str, device: torch.device) -> torch.nn.Module:
    """It is in host memory. Each weight is drawn on the device, which is many times faster."""
    width, hidden, layers, heads, vocabulary = SIZES[size]
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        vocab_size=vocabulary,
        use_cache=False,
    )
    with torch.device("meta"):
        llama = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for param in llama.to_empty(device="cpu").parameters():
        drawn = torch.ones_like(param, device=device)
        param.detach().copy_(drawn.normal_(std=0.02) if param.ndim > 1 else drawn)
    llama.model.rotary_emb = type(llama.model.rotary_emb)(config)
    # transformers has renamed this method. Under either name it is non-reentrant.
    getattr(llama, "activation_checkpointing_enable", llama.gradient_checkpointing_enable)()
    return llama


def parse_arguments() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("--size", choices=list(SIZES), default="8b")
    places = ["none", "state", "gradients", "weights"]
    parser.add_argument("--offload", choices=places, default="gradients", help="all up to this")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters; needs peft")
    parser.add_argument("--stochastic-rounding", action="store_true", help="keep no masters")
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
    llama = random_llama(arguments.size, arguments.device)
    if arguments.lora:
        import peft

        peft.get_peft_model(llama, peft.LoraConfig(r=arguments.lora, target_modules="all-linear"))
    model = WithLoss(llama)
    if arguments.offload == "weights":
        fused_optim.offload_weights(model, arguments.device)
    offload = fused_optim.Offload(arguments.offload == "gradients", state_dir=arguments.state_dir)
    optimizer = fused_optim.FusedAdamW(
        [param for param in model.to(arguments.device).parameters() if param.requires_grad],
        lr=2e-4 if arguments.lora else 2e-5,
        state_dtype=arguments.state_dtype,
        stochastic_rounding=arguments.stochastic_rounding,
        max_grad_norm=1.0,
        offload=None if arguments.offload == "none" else offload,
    )

    generator = torch.Generator().manual_seed(0)
    losses, seconds = [], []
    for _ in (progress := trange(arguments.steps)):
        start, total_loss = time.perf_counter(), torch.zeros((), device=arguments.device)
        for _ in range(arguments.accumulate):
            tokens = arguments.corpus.sample(arguments.batch, generator)
            loss = model(tokens) / arguments.accumulate
            loss.backward()
            total_loss += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total_loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    report, usual = optimizer.memory_report(), statistics.median(seconds)
    rate = arguments.accumulate * arguments.batch * arguments.context / usual
    trained = report["elements"] / 1e9
    print(f"{trained:.2f} G trained parameters, loss {losses[0]:.3f} to {losses[-1]:.3f}")
    print(
        f"{rate:.0f} tokens a second; a step takes {usual:.2f} s, and the first {seconds[0]:.1f} s"
    )
    for memory, size in report["by_memory"].items():
        print(f"{size / 1e9:.1f} GB of the optimizer's in {memory} memory")
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{peak / 1e9:.1f} GB of host memory at the peak, for the whole process")
    if on_gpu:
        used, held = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(f"{used / 2**30:.1f} GiB of GPU memory at the peak, of {held / 2**30:.1f} reserved")


if __name__ == "__main__":
    main()
