"""Trains a small Llama under FSDP2 with masters, 8-bit state and clipping, and saves or resumes it.

The second command goes on from the first one's checkpoint, on another number of ranks:

    torchrun --standalone --nproc-per-node=2 examples/sharded.py run --steps 100
    torchrun --standalone --nproc-per-node=3 examples/sharded.py run --steps 200

It needs transformers. The ranks use CPUs, or share the GPUs, if there is not a GPU for each.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from corpus import Corpus, python_reference
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

import fused_optim

CONFIG = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2, "vocab_size": 256}
CONTEXT, MICRO_BATCH, ACCUMULATION, WARM_UP = 64, 6, 2, 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for checkpoints; the latest is resumed")
    parser.add_argument("--steps", type=int, default=100, help="in all, earlier runs included")
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    if MICRO_BATCH % int(os.environ["WORLD_SIZE"]):
        parser.error(f"the number of ranks must divide the micro-batch of {MICRO_BATCH}")
    return arguments


def join_the_ranks() -> torch.device:
    device = torch.device("cpu")
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus))
        if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:  # NCCL shares a GPU only between hosts
            os.environ["NCCL_HOSTID"] = os.environ["RANK"]
    dist.init_process_group(fused_optim.device.get_nccl_backend())
    return device


def sharded_llama() -> torch.nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(**CONFIG, num_attention_heads=4, use_cache=False)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    return model


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def main() -> None:
    arguments, device = parse_arguments(), join_the_ranks()
    corpus, model = Corpus(python_reference(), CONTEXT - 1, device), sharded_llama()
    optimizer = fused_optim.FusedAdamW(
        model.parameters(), lr=3e-3, state_dtype="int8", max_grad_norm=1.0
    )
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP, total_iters=WARM_UP)
    optimizer.init_state()
    held_out = corpus.held_out_windows(24)

    def report_loss(event: str) -> None:
        with torch.no_grad():
            loss = model(held_out, labels=held_out).loss
        model.reshard()  # FSDP leaves the outermost parameters gathered until a backward pass
        where = f"step {scheduler.last_epoch} on {dist.get_world_size()} ranks"
        report(f"{event} at {where}: held-out loss {loss:.4f}")

    if saved := sorted(arguments.folder.glob("step-*/.metadata")):
        folder = saved[-1].parent
        dcp.load(
            {"model": get_model_state_dict(model), "scheduler": scheduler}, checkpoint_id=folder
        )
        fused_optim.distributed.load_optimizer(model, optimizer, folder)
    report_loss("Resumed" if saved else "Started")

    for step in range(scheduler.last_epoch, arguments.steps):
        generator = torch.Generator().manual_seed(step)  # the same batch on any number of ranks
        for _ in range(ACCUMULATION):
            tokens = corpus.sample(MICRO_BATCH, generator)[dist.get_rank() :: dist.get_world_size()]
            (model(tokens, labels=tokens).loss / ACCUMULATION).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    if (folder := arguments.folder / f"step-{scheduler.last_epoch:08}") / ".metadata" not in saved:
        contents = {
            "model": get_model_state_dict(model),
            "optimizer": get_optimizer_state_dict(model, optimizer),
            "scheduler": scheduler,
        }
        dcp.save(contents, checkpoint_id=folder)
    report_loss("Saved")
    report(f"{optimizer.memory_report()['bytes_per_element']:.2f} bytes of state for each weight")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
