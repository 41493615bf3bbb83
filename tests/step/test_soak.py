"""Long runs leave memory where it was, and threads leave each other alone."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fused_optim import CPUAdamW, FusedAdamW, FusedLAMB, FusedMuon
from fused_optim._runtime.meminfo import resident_bytes
from harness import assert_same, clones, give_grads, parameters, params_of

pytestmark = pytest.mark.soak

MAKERS = {
    "adamw": lambda params: FusedAdamW(params, max_grad_norm=1.0, state_dtype="int8"),
    "lamb": FusedLAMB,
    "on the cpu": lambda params: CPUAdamW(params, offload_compute="cpu"),
    "on the gpu": lambda params: CPUAdamW(params, offload_compute="gpu"),
}


def assert_memory_is_flat(run, count, device):
    """Pinned pages are resident too. The slack is under 50 bytes a round at full length."""
    if hasattr(ctypes.CDLL(None), "__asan_init"):
        pytest.skip("AddressSanitizer holds freed memory back")

    def usage():
        gc.collect()
        # Python's cache of attributes keeps up to 4,096 of the names that the module looks up.
        (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
        ctypes.CDLL(None).malloc_trim(0)
        on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
        return resident_bytes(), sys.getallocatedblocks(), on_gpu

    run(count // 10)
    before = usage()
    run(count)
    host, objects, gpu = (now - then for now, then in zip(usage(), before, strict=True))
    assert host < 4 << 20
    assert objects < 100 + count / 4
    assert gpu <= 0


@pytest.mark.parametrize("name", MAKERS)
def test_many_steps(name, device, length):
    optimizer = MAKERS[name](params := parameters(device, shapes=[(4100,), (3,)]))
    give_grads(params)

    def run(count):
        for _ in range(count):
            optimizer.step()

    assert_memory_is_flat(run, count := length(2000, 100_000), device)
    assert optimizer.state[params[0]]["step"] == count + count // 10
    assert params[0].isfinite().all()


@pytest.mark.parametrize("name", [*MAKERS, "muon", "files"])
def test_many_optimizers_made_and_dropped(name, device, length, tmp_path):
    others = {"muon": FusedMuon, "files": lambda params: CPUAdamW(params, state_dir=tmp_path)}
    give_grads(params := parameters(device, shapes=[(16, 5000)]))

    def run(count):
        for _ in range(count):
            {**MAKERS, **others}[name](params).step()

    assert_memory_is_flat(run, length(40, 1000), device)


@pytest.mark.parametrize("name", [*MAKERS, pytest.param("muon", marks=pytest.mark.cublas)])
def test_two_threads_on_two_streams(name, device, length):
    make = FusedMuon if name == "muon" else MAKERS[name]

    def run(start):
        """Each gradient is made on the thread's own stream, from the weights before it."""
        optimizer = make(clones(start))
        for _ in range(length(10, 500)):
            for param in params_of(optimizer):
                param.grad = param.detach().sin()
            optimizer.step()
        return optimizer

    def run_on_a_stream(start):
        if device == "cpu":
            return run(start)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            optimizer = run(start)
        stream.synchronize()
        return optimizer

    starts = [parameters(device, shapes=[(16, 5000), (3, 3)]) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(run_on_a_stream, starts))
    for start, optimizer in zip(starts, together, strict=True):
        assert_same(optimizer, run(start))
