"""The other libraries' ways to keep optimizer state and weights on the host."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._data import grads_of

_REFLOW = {"stage": 3, "overlap_comm": True, "reflow": {}}
# Reflow can send gradients only once their bucket is full, and the default holds 500 million.
_SMALL_BUCKETS = {"reduce_bucket_size": 50_000_000}
# One rank gains nothing from releasing and fetching each layer's weights.
_WHOLE_WEIGHTS = {"stage3_param_persistence_threshold": 10**12}

# Which form of Reflow is the fastest depends on the host, so all of them are timed.
DEEPSPEED_MODES: dict[str, dict[str, Any]] = {
    "DeepSpeed ZeRO-2 offload": {"stage": 2, "contiguous_gradients": True, "overlap_comm": True},
    "DeepSpeed Reflow": _REFLOW,
    "DeepSpeed Reflow, whole weights": _REFLOW | _WHOLE_WEIGHTS,
    "DeepSpeed Reflow, whole weights, small buckets": _REFLOW | _WHOLE_WEIGHTS | _SMALL_BUCKETS,
}
STREAMING_MODES: dict[str, dict[str, Any]] = {
    f"{name}, offload_param": mode | {"offload_param": {"device": "cpu", "pin_memory": True}}
    for name, mode in (
        ("DeepSpeed Reflow", _REFLOW),
        ("DeepSpeed Reflow, small buckets", _REFLOW | _SMALL_BUCKETS),
    )
}


class Loop(NamedTuple):
    backward: Callable[[Tensor, bool], object]  # takes a loss, and whether it is a step's last
    step: Callable[[], object]
    wrapper: torch.nn.Module | None = None  # is called in the model's place
    close: Callable[[], object] = lambda: None


def usual_loop(optimizer: torch.optim.Optimizer, clip: Callable[[], object] | None = None) -> Loop:
    def step() -> None:
        if clip:
            clip()
        optimizer.step()
        optimizer.zero_grad()

    return Loop(lambda loss, _: loss.backward(), step)


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def in_series(params: list[Tensor], **options: Any) -> Callable[[], None]:
    """Copy down, DeepSpeedCPUAdam on float32 masters, cast, copy up."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    masters = [param.detach().float().cpu() for param in params]
    narrow = [torch.empty(p.shape, dtype=p.dtype, pin_memory=True) for p in params]
    for master in masters:
        master.grad = torch.empty(master.shape, pin_memory=True)
    optimizer = DeepSpeedCPUAdam(masters, **options)

    def step() -> None:
        for on_host, grad in zip(grads_of(masters), grads_of(params), strict=True):
            on_host.copy_(grad, non_blocking=True)
        torch.cuda.synchronize()
        optimizer.step()
        for staged, master in zip(narrow, masters, strict=True):
            staged.copy_(master)
        for param, staged in zip(params, narrow, strict=True):
            param.detach().copy_(staged, non_blocking=True)

    return step


def deepspeed_engine(
    model: torch.nn.Module, mode: dict[str, Any], micro_batches: int, limit: float, **options: Any
) -> Loop:
    """DeepSpeed's engine on one rank. It builds the CPU optimizer that its mode needs."""
    import deepspeed

    _start_one_rank()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": limit,
        "optimizer": {"type": "AdamW", "params": options},
        "zero_optimization": {"offload_optimizer": {"device": "cpu", "pin_memory": True}, **mode},
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU at every step
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def backward(loss: Tensor, is_last: bool) -> None:
        engine.backward(loss * micro_batches)  # the engine divides the loss again
        if not is_last:
            engine.step()  # only counts the micro-batch

    # Until it is destroyed, Reflow confines this thread to three cores.
    return Loop(backward, engine.step, engine, engine.destroy)


def trainstream(model: torch.nn.Module, micro_batches: int, limit: float, **options: Any) -> Loop:
    import trainstream

    _, optimizer = trainstream.wrap(
        model,
        torch.optim.AdamW(model.parameters(), **options),
        offload=True,
        param_offload=True,
        quantize="none",
        moment_dtype="float32",
        max_grad_norm=limit,
        accumulation_steps=micro_batches,
    )
    return usual_loop(optimizer)


def shard_to_the_host(model: Any) -> None:
    """FSDP2's CPUOffloadPolicy, on one rank."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    _start_one_rank()
    for module in (*model.model.layers, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())


def _start_one_rank() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo")
    if not torch.distributed.is_initialized():
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)


def torchao(model: torch.nn.Module, **options: Any) -> torch.optim.Optimizer:
    """It has no masters, and keeps its moments in bfloat16."""
    from torchao.optim import CPUOffloadOptimizer

    optimizer: torch.optim.Optimizer = CPUOffloadOptimizer(
        model.parameters(), torch.optim.AdamW, offload_gradients=True, fused=True, **options
    )
    return optimizer
