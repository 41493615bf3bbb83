"""Times offload on Llama 3.2 1B in bfloat16, beside DeepSpeed and torchao if they are installed."""

import argparse
import ctypes
import functools
import gc
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .. import CPUAdamW, FusedAdam
from .._runtime import machine
from . import _expected, _memory, _offload_peers, _report, _timing
from ._data import Data
from ._offload_peers import Update
from ._workloads import llama1b

_GPU = torch.device("cuda", 0)
_ADAMW: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
_BATCH = (4, 2048)
_WARM_UPS = 2

Row = list[str]


def _steps(repeats: int) -> Iterator[Row]:
    yield ["step() alone", "ms", "speed-up"]
    data = Data(llama1b(), torch.bfloat16, _GPU, grad_offset=0)
    data.reset()
    with torch.no_grad():
        expected = list(_expected.adamw(data.params, float("inf"), **_ADAMW))

    def ours(**options: Any) -> _timing.Call:
        optimizer: FusedAdam = CPUAdamW(data.params, **_ADAMW, **options)
        return optimizer.step

    def seconds_of(name: str, make: Callable[[], _timing.Call]) -> float:
        data.reset()
        step = make()
        step()
        if not (error := _expected.error(data.params, expected)) <= 5e-3:
            sys.exit(f"The benchmark stopped: {name} is wrong by {error:.1e}")
        return _median_seconds(step, repeats)

    serial = None
    if _is_installed("deepspeed"):
        name = "DeepSpeedCPUAdam and copies, in series"
        serial = seconds_of(name, lambda: _offload_peers.in_series(data.params, **_ADAMW))
        yield [name, f"{1e3 * serial:.0f}", ""]
        _release_memory()
    for moments in ("float32", "bfloat16", "int8"):
        for compute in ("cpu", "gpu"):
            name = f'{moments} moments, "{compute}"'
            make = functools.partial(ours, state_dtype=moments, offload_compute=compute)
            seconds = seconds_of(name, make)
            yield [name, f"{1e3 * seconds:.0f}", f"{serial / seconds:.2f}x" if serial else ""]


def _after_backward(optimizer: torch.optim.Optimizer) -> Update:
    def update(loss: Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return update


def _ours(model: torch.nn.Module, in_backward: bool, **options: Any) -> Update:
    optimizer = CPUAdamW(model.parameters(), **_ADAMW, **options)

    def update(loss: Tensor) -> None:
        with optimizer.step_in_backward():
            loss.backward()

    return update if in_backward else _after_backward(optimizer)


def _contenders() -> dict[str, Callable[[torch.nn.Module], Update]]:
    contenders: dict[str, Callable[[torch.nn.Module], Update]] = {
        "no offload: torch fused, all bfloat16": lambda model: _after_backward(
            torch.optim.AdamW(model.parameters(), fused=True, **_ADAMW)
        ),
        "ours": lambda model: _ours(model, False),
        "ours, in backward": lambda model: _ours(model, True),
        "ours, in backward, int8 moments": lambda model: _ours(model, True, state_dtype="int8"),
    }
    if _is_installed("torchao"):
        contenders["torchao, all bfloat16"] = lambda model: _after_backward(
            _offload_peers.torchao(model, **_ADAMW)
        )
    if _is_installed("deepspeed"):
        contenders["DeepSpeed ZeRO-2"] = lambda model: _offload_peers.zero2(model, **_ADAMW)
    return contenders


def _llama() -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    with _GPU:
        model: torch.nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model


def _iterate(make: Callable[[torch.nn.Module], Update], repeats: int) -> Row:
    model, tokens = _llama(), torch.randint(128256, _BATCH, device=_GPU)
    losses = []
    model(tokens, labels=tokens).loss.backward()  # loads the libraries, which take host memory
    model.zero_grad()
    _release_memory()
    before = _memory.resident_bytes()
    update = make(model)

    def iteration() -> None:
        loss = model(tokens, labels=tokens).loss
        losses.append(loss.detach())
        update(loss)

    seconds = _median_seconds(iteration, repeats)
    host = (_memory.resident_bytes() - before) / sum(p.numel() for p in model.parameters())
    return [f"{1e3 * seconds:.0f}", f"{max(host, 0):.1f}", f"{losses[-1]:.2f}"]


def _iterations(repeats: int) -> Iterator[Row]:
    yield ["whole iteration", "ms", "host bytes a parameter", "last loss"]
    for name, make in _contenders().items():
        _release_memory()
        yield [name, *_iterate(make, repeats)]


def _median_seconds(call: _timing.Call, repeats: int) -> float:
    times = []
    for _ in range(_WARM_UPS + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[_WARM_UPS:])


def _release_memory() -> None:
    gc.collect()
    # torch and the C library both keep freed memory, which the next contender would get unseen.
    torch._C._host_emptyCache()
    ctypes.CDLL(None).malloc_trim(0)


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def main() -> None:
    tables = {"step": _steps, "iteration": _iterations}
    parser = argparse.ArgumentParser("python -m fused_optim.bench.offload", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--repeats", type=int, default=5, help="timed calls of each contender")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if "iteration" in arguments.tables and not _is_installed("transformers"):
        parser.error("the iteration table needs a model: pip install transformers")

    cpu = torch.device("cpu")
    print(f"{machine.describe(_GPU)}, {machine.describe(cpu)}, torch {torch.__version__}")
    host, link = _timing.bandwidth(cpu, 0.3) / 1e9, _timing.link_bandwidth(_GPU, 0.3) / 1e9
    print(f"host memory {host:.0f} GB/s, PCIe {link:.0f} GB/s each way at once", flush=True)
    for name in arguments.tables:
        rows: list[Row] = []
        try:
            for row in tqdm(tables[name](arguments.repeats), desc=name, leave=False):
                rows.append(row)
        finally:  # a peer that fails does not take the other rows with it
            print(f"\n{_report.markdown(rows)}", flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
