"""The tables of whole training iterations, with state on the host."""

import ctypes
import functools
import gc
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import FusedAdamW, FusedMuon, muon_groups
from .._runtime import meminfo
from . import _models, _offload_peers, _timing
from ._offload_peers import Loop, is_installed, usual_loop
from ._rules import AdamWRule

_GPU = torch.device("cuda", 0)
_ADAMW: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
_MICRO_BATCH = (4, 2048)
_WARM_UPS = 2
_COLUMNS = ["ms", "forward and backward", "GPU GiB", "host bytes a parameter", "last loss"]

Contenders = dict[str, Callable[[Module], Loop]]


def standard_recipe(repeats: int) -> Iterator[list[str]]:
    """Four micro-batches, and clipping to 1."""
    recipe: dict[str, Any] = {"master_weights": True, "max_grad_norm": 1.0}

    def ours(cls: Any, **options: Any) -> Callable[[Module], Loop]:
        return lambda model: usual_loop(cls(model.parameters(), **_ADAMW, **recipe, **options))

    contenders: Contenders = {
        "no offload: torch fused, all bfloat16": functools.partial(_torch, clips=True),
        "no offload: ours": ours(FusedAdamW),
        'ours, "state"': ours(FusedAdamW, offload="state"),
        'ours, "gradients"': ours(FusedAdamW, offload="gradients"),
        'ours, "state", int8 moments': ours(FusedAdamW, offload="state", state_dtype="int8"),
        'ours, "gradients", int8 moments': ours(
            FusedAdamW, offload="gradients", state_dtype="int8"
        ),
        'ours, "gradients", AdamW as a rule': ours(AdamWRule, offload="gradients"),
        'ours, "gradients", Muon': lambda model: usual_loop(
            FusedMuon(muon_groups(model, **_ADAMW), offload="gradients", **recipe)
        ),
    }
    return _table("standard recipe", contenders | _deepspeed(4, 1.0), 4, repeats)


def one_batch(repeats: int) -> Iterator[list[str]]:
    """No accumulation and no clipping, as stepping in backward and torchao need."""
    contenders: Contenders = {
        "no offload: torch fused, all bfloat16": functools.partial(_torch, clips=False),
        "ours": lambda model: usual_loop(FusedAdamW(model.parameters(), offload="state", **_ADAMW)),
        "ours, in backward": _in_backward,
        "ours, in backward, int8 moments": functools.partial(_in_backward, state_dtype="int8"),
    }
    if is_installed("torchao"):
        contenders["torchao, all bfloat16"] = lambda model: usual_loop(
            _offload_peers.torchao(model, **_ADAMW)
        )
    return _table("one batch", contenders | _deepspeed(1, 0.0), 1, repeats)


def _torch(model: Module, clips: bool) -> Loop:
    optimizer = torch.optim.AdamW(params := list(model.parameters()), fused=True, **_ADAMW)
    clip = functools.partial(torch.nn.utils.clip_grad_norm_, params, 1.0)
    return usual_loop(optimizer, clip if clips else None)


def _in_backward(model: Module, **options: Any) -> Loop:
    optimizer = FusedAdamW(model.parameters(), offload="state", **_ADAMW, **options)

    def backward(loss: Tensor, _: bool) -> None:
        with optimizer.step_in_backward():
            loss.backward()

    return Loop(backward, lambda: None)


def _deepspeed(micro_batches: int, limit: float) -> Contenders:
    make = functools.partial(
        _offload_peers.zero2, micro_batches=micro_batches, limit=limit, **_ADAMW
    )
    return {"DeepSpeed ZeRO-2 offload": make} if is_installed("deepspeed") else {}


def _table(
    title: str, contenders: Contenders, micro_batches: int, repeats: int
) -> Iterator[list[str]]:
    yield [title, *_COLUMNS]
    for name, make in contenders.items():
        _release_memory()
        yield [name, *_iterate(make, micro_batches, repeats)]


def _iterate(make: Callable[[Module], Loop], micro_batches: int, repeats: int) -> list[str]:
    model = _models.llama(_models.LLAMA_1B, torch.bfloat16)
    batches = torch.randint(_models.VOCABULARY, (micro_batches, *_MICRO_BATCH), device=_GPU)
    model(batches[0], labels=batches[0]).loss.backward()  # the libraries take host memory to load
    model.zero_grad()
    _release_memory()
    torch.cuda.reset_peak_memory_stats()
    before = meminfo.resident_bytes()
    loop = make(model)
    losses: list[Tensor] = []
    until_the_step: list[float] = []

    def all_micro_batches() -> None:
        for index, tokens in enumerate(batches):
            loss = model(tokens, labels=tokens).loss
            losses.append(loss.detach())
            loop.backward(loss / micro_batches, index == micro_batches - 1)

    def iteration() -> None:
        until_the_step.append(_timing.median_seconds(all_micro_batches, 1, warm_ups=0))
        loop.step()

    seconds = _timing.median_seconds(iteration, repeats, _WARM_UPS)
    host = (meminfo.resident_bytes() - before) / sum(p.numel() for p in model.parameters())
    return [
        f"{1e3 * seconds:.0f}",
        f"{1e3 * statistics.median(until_the_step[_WARM_UPS:]):.0f}",
        f"{torch.cuda.max_memory_allocated() / 2**30:.1f}",
        f"{max(host, 0):.1f}",
        f"{losses[-1]:.2f}",
    ]


def _release_memory() -> None:
    gc.collect()
    # torch and the C library both keep freed memory, which the next contender would get unseen.
    torch._C._host_emptyCache()
    ctypes.CDLL(None).malloc_trim(0)
