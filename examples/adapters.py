"""Trains LoRA adapters on a pretrained model with one of our optimizers, and with its original."""

import argparse
import pkgutil
import statistics
import time
from collections.abc import Callable

import peft
import torch
from corpus import add_text_options, read_text
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fused_optim
from fused_optim import extras

DEVICE = fused_optim.device.get_device_name()
# Our class, the original's import path, and a rate that suits adapters.
OPTIMIZERS = {
    "prodigy": (extras.Prodigy, "prodigyopt:Prodigy", 1.0),
    "prodigy-plus": (extras.ProdigyPlusScheduleFree, "prodigyplus:ProdigyPlusScheduleFree", 1.0),
    "schedule-free": (extras.AdamWScheduleFree, "schedulefree:AdamWScheduleFree", 1e-3),
    "came": (extras.CAME, "came_pytorch:CAME", 1e-4),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_text_options(parser)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--optimizer", type=str.lower, choices=OPTIMIZERS, default="prodigy")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=64)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.context - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --context at least 2")
    try:
        arguments.original = pkgutil.resolve_name(OPTIMIZERS[arguments.optimizer][1])
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    except (ImportError, OSError) as error:
        parser.error(str(error))
    tokens = tokenizer(read_text(parser, arguments), verbose=False)["input_ids"]
    if len(tokens) < 32 * arguments.context:
        parser.error(f"the text has {len(tokens)} tokens, and needs {32 * arguments.context}")
    arguments.rows = torch.tensor(tokens).unfold(0, arguments.context, arguments.context).to(DEVICE)
    return arguments


def now() -> float:
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def train(arguments: argparse.Namespace, cls: Callable[..., torch.optim.Optimizer]) -> str:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(arguments.model).to(DEVICE)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    adapters = [param for param in model.parameters() if param.requires_grad]
    optimizer = cls(adapters, lr=OPTIMIZERS[arguments.optimizer][2])
    training, held_out = arguments.rows[:-16], arguments.rows[-16:]

    def held_out_loss() -> Tensor:
        getattr(optimizer, "eval", lambda: None)()
        with torch.no_grad():
            loss: Tensor = model.eval()(held_out, labels=held_out).loss
        model.train()
        getattr(optimizer, "train", lambda: None)()
        return loss

    before, iterations, steps = held_out_loss(), [], []
    for _ in range(arguments.steps):
        batch, start = training[torch.randint(len(training), (arguments.batch,))], now()
        model(batch, labels=batch).loss.backward()
        middle = now()
        optimizer.step()
        optimizer.zero_grad()
        steps.append((end := now()) - middle)
        iterations.append(end - start)
    step, iteration = (1e3 * statistics.median(each) for each in (steps, iterations))
    return (
        f"held-out loss {before:.4f} to {held_out_loss():.4f}; "
        f"{step:.2f} ms a step, {iteration:.1f} ms an iteration"
    )


def main() -> None:
    arguments = parse_arguments()
    ours, path, _ = OPTIMIZERS[arguments.optimizer]
    print(f"fused_optim on {DEVICE}: {train(arguments, ours)}")
    print(f"{path.partition(':')[0]} on {DEVICE}: {train(arguments, arguments.original)}")


if __name__ == "__main__":
    main()
