"""One update gives the same bits on every device, instruction set and thread count."""

import subprocess

import pytest
import torch

from fused_optim import CPUAdam, CPUAdamW, FusedAdam, FusedAdamW, ops
from harness import (
    ELEMENTWISE,
    ISAS,
    ROOT,
    WEIGHTS,
    assert_same,
    clones,
    each_kind,
    every_kernel,
    give_grads,
    parameters,
    random,
    snapshot,
    step_together,
)

SHAPES = [(70_001,), (33, 5), (1,)]


def trained(kind, device, dtype, steps=12, **options):
    torch.manual_seed(0)
    params = parameters(device, dtype, SHAPES)
    optimizer = kind(params, **options)
    for step in range(steps):
        give_grads(params, scale=2.0 ** (-step))
        optimizer.step()
    return snapshot(optimizer)


@pytest.mark.parametrize("kind", ELEMENTWISE, ids=str)
@pytest.mark.parametrize(
    ("dtype", "options"), [*WEIGHTS.values(), (torch.float64, {})], ids=[*WEIGHTS, "fp64"]
)
def test_every_backend_agrees_with_scalar_code(kind, backend, dtype, options, monkeypatch):
    result = trained(kind, backend, dtype, **options)
    monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", "scalar")
    assert_same(result, trained(kind, "cpu", dtype, **options))


@each_kind(stands_for_kernels=True, compiles=False, multiplies=False)
def test_steps_with_norms_repeat_on_any_cpu(kind, monkeypatch):
    expected = trained(kind, "cpu", torch.float32, steps=3, max_grad_norm=1.0, num_threads=1)
    for isa, threads in zip(ISAS * 3, (2, 3, 7), strict=False):
        monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", isa)
        options = {"max_grad_norm": 1.0, "num_threads": threads}
        assert_same(trained(kind, "cpu", torch.float32, steps=3, **options), expected)


@every_kernel
def test_steps_with_norms_repeat(kind, device):
    first, second = (trained(kind, device, torch.float32, max_grad_norm=1.0) for _ in range(2))
    assert_same(first, second)


@pytest.mark.parametrize(("cpu", "fused"), [(CPUAdam, FusedAdam), (CPUAdamW, FusedAdamW)])
def test_cpu_adam_is_fused_adam(cpu, fused, device):
    params = parameters(shapes=SHAPES)
    optimizers = cpu(params), fused(clones(params, device))
    step_together(*optimizers, steps=5)
    assert_same(*optimizers)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_round_as_torch_does(backend, narrow):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(narrow)
    every = every[~((every != 0) & (every.float().abs() < 2.0**-126))]  # flushed to zero
    wide = torch.empty(len(every), device=backend)
    ops.scale_([every.to(backend)], 1.0, out=[wide])
    assert_same(wide, every.float())

    finite = every[every.isfinite()].float().unique().double()
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    ties = ties[ties.abs() > 2.0**-125]
    limits = torch.tensor([65519.99, 65520.0, 3.4e38, -3.4e38])
    values = torch.cat(
        [ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), limits, random(99)]
    )
    rounded = torch.empty(len(values), dtype=narrow, device=backend)
    ops.scale_([values.to(backend)], 1.0, out=[rounded])
    assert_same(rounded, values.to(narrow))


@pytest.mark.compiler
def test_the_check_under_emulation_still_compiles():
    """CI has no qemu, so nothing else there would notice that tests/emulated is out of date."""
    command = ["c++", "-std=c++17", "-fsyntax-only", "-Icsrc", "tests/emulated/checksum.cpp"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
