"""The tables of whole training iterations, with state or weights on the host."""

import contextlib
import ctypes
import functools
import gc
import itertools
import re
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .. import FusedAdamW, FusedMuon, muon_groups, offload_weights
from .._runtime import meminfo
from . import _models, _offload_peers, _report
from ._offload_peers import Loop, is_installed, usual_loop
from ._rules import AdamWRule

_GPU = torch.device("cuda", 0)
_ADAMW: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
_WARM_UPS = 3  # state is made, and ZeRO-3 learns the order of the layers
_COLUMNS = ["range", "forward and backward", "GPU GiB", "host bytes a parameter", "last loss"]
_PEERS = (
    "DeepSpeed",
    "FSDP2",
    "torchao",
    "TrainStream",
)  # how the names of the other libraries' rows begin

Contenders = dict[str, Callable[[Module], Loop]]


class _Job(NamedTuple):
    micro_batches: int
    sequences: int = 4  # in each micro-batch
    context: int = 2048
    sizes: dict[str, int] = _models.LLAMA_1B
    is_checkpointed: bool = False


class _Result(NamedTuple):
    ms: float
    cells: list[str]  # those of _COLUMNS


def standard_recipe(repeats: int, rows: re.Pattern[str]) -> Iterator[list[str]]:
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
        "ours, hidden step": _streaming(None),
        "ours, hidden step, bfloat16 moments": _streaming(None, state_dtype="bfloat16"),
        'ours, "gradients", AdamW as a rule': ours(AdamWRule, offload="gradients"),
        'ours, "gradients", Muon': lambda model: usual_loop(
            FusedMuon(muon_groups(model, **_ADAMW), offload="gradients", **recipe)
        ),
    }
    return _table("standard recipe", contenders | _deepspeed(4, 1.0), rows, _Job(4), repeats)


def weights_on_the_host(
    micro_batches: int, repeats: int, rows: re.Pattern[str]
) -> Iterator[list[str]]:
    """A checkpointed model of 3 billion parameters, and 32,768 tokens for each step."""

    def resident(**options: Any) -> Callable[[Module], Loop]:
        return functools.partial(_clipped_adamw, **options)

    def with_fsdp2(model: Module) -> Loop:
        _offload_peers.shard_to_the_host(model)
        return _clipped_adamw(model)

    contenders: Contenders = {
        "no offload: ours": resident(),
        'weights on the GPU: ours, "gradients"': resident(offload="gradients"),
        "ours": _streaming(0),
        "ours, bfloat16 moments": _streaming(0, state_dtype="bfloat16"),
        "FSDP2 offload, with our optimizer": with_fsdp2,
        **_deepspeed(micro_batches, 1.0, _offload_peers.STREAMING_MODES),
    }
    if is_installed("trainstream"):
        contenders["TrainStream"] = functools.partial(
            _offload_peers.trainstream, micro_batches=micro_batches, limit=1.0, **_ADAMW
        )
    job = _Job(micro_batches, 16 // micro_batches, sizes=_models.LLAMA_3B, is_checkpointed=True)
    return _table(f"3 B, {micro_batches} micro-batches", contenders, rows, job, repeats)


def _clipped_adamw(model: Module, **options: Any) -> Loop:
    optimizer = FusedAdamW(model.parameters(), max_grad_norm=1.0, **_ADAMW, **options)
    # Reading the state waits for a hidden step, whose memory would count for the next row.
    return usual_loop(optimizer)._replace(close=optimizer.state_dict)


def _streaming(gpu_bytes: int | None, **options: Any) -> Callable[[Module], Loop]:
    def make(model: Module) -> Loop:
        offload_weights(model, gpu_bytes=gpu_bytes, activations=gpu_bytes is not None)
        return _clipped_adamw(model, **options)

    return make


def one_batch(repeats: int, rows: re.Pattern[str]) -> Iterator[list[str]]:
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
    return _table("one batch", contenders | _deepspeed(1, 0.0), rows, _Job(1), repeats)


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


def _deepspeed(
    micro_batches: int,
    limit: float,
    modes: dict[str, dict[str, Any]] = _offload_peers.DEEPSPEED_MODES,
) -> Contenders:
    make = functools.partial(
        _offload_peers.deepspeed_engine, micro_batches=micro_batches, limit=limit, **_ADAMW
    )
    modes = modes if is_installed("deepspeed") else {}
    return {name: functools.partial(make, mode=mode) for name, mode in modes.items()}


def _table(
    title: str, contenders: Contenders, rows: re.Pattern[str], job: _Job, repeats: int
) -> Iterator[list[str]]:
    """Times the contenders whose names match `rows`, and raises at the end if any has failed."""
    yield [title, "ms", "speed-up", *_COLUMNS]
    results: dict[str, _Result] = {}
    failed = []
    for name in filter(rows.search, contenders):
        try:
            results[name] = result = _iterate(contenders[name], job, repeats)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        else:  # The figures appear at once, in case a later contender kills the process.
            print(f"\n{name}: {result.ms:.0f} ms", *result.cells, sep=" | ", file=sys.stderr)
    peers = [result.ms for name, result in results.items() if name.startswith(_PEERS)]
    for name, (ms, cells) in results.items():
        speedup = _report.speedup(min(peers), ms) if peers and name.startswith("ours") else ""
        yield [name, f"{ms:.0f}", speedup, *cells]
    if failed:
        raise RuntimeError(f"These rows failed, with the errors above: {'; '.join(failed)}")


def _iterate(make: Callable[[Module], Loop], job: _Job, repeats: int) -> _Result:
    """Times iterations in steady state, from the start of one to the start of the next.

    The times are those of events in the GPU's stream, and nothing here waits for the GPU between
    them. So work that a contender hides behind the next iteration counts as far as it delays it.
    """
    _release_memory()
    left_by_others = torch.cuda.memory_allocated()
    model, micro_batches = (
        _models.llama(job.sizes, torch.bfloat16, job.is_checkpointed),
        job.micro_batches,
    )
    elements = sum(param.numel() for param in model.parameters())  # before ZeRO-3 empties them
    batches = torch.randint(
        _models.VOCABULARY, (micro_batches, job.sequences, job.context), device=_GPU
    )
    model(batches[0], labels=batches[0]).loss.backward()  # the libraries take host memory to load
    model.zero_grad()
    _release_memory()
    before = meminfo.resident_bytes()
    with contextlib.closing(make(model)) as loop:
        torch.cuda.reset_peak_memory_stats()  # the weights may have left the GPU by now
        forward = model if loop.wrapper is None else loop.wrapper
        starts, steps = [_event()], []
        for _ in range(_WARM_UPS + repeats):
            for index, tokens in enumerate(batches):
                loss = forward(tokens, labels=tokens).loss
                loop.backward(loss / micro_batches, index == micro_batches - 1)
            steps.append(_event())
            loop.step()
            starts.append(_event())
        torch.cuda.synchronize()
        host = (meminfo.resident_bytes() - before) / elements
        gpu = (torch.cuda.max_memory_allocated() - left_by_others) / 2**30

    whole = [start.elapsed_time(end) for start, end in itertools.pairwise(starts)][_WARM_UPS:]
    until_the_step = [a.elapsed_time(b) for a, b in zip(starts[:-1], steps, strict=True)]
    cells = [
        f"{min(whole):.0f} to {max(whole):.0f}",
        f"{statistics.median(until_the_step[_WARM_UPS:]):.0f}",
        f"{gpu:.1f}",
        f"{max(host, 0):.1f}",
        f"{loss.item():.2f}",
    ]
    return _Result(statistics.median(whole), cells)


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _release_memory() -> None:
    gc.collect()
    # torch and the C library both keep freed memory, which the next contender would get unseen.
    torch._C._host_emptyCache()
    ctypes.CDLL(None).malloc_trim(0)
