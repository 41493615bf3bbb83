"""A training step inside torch.compile."""

import logging

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from fused_optim import GradScaler, clip_grad_norm_, ops
from harness import assert_same, clones, every_kernel, parameters, python


def training_step(kind, params):
    optimizer = kind(params, max_grad_norm=1.0)
    scaler = GradScaler(params[0].device.type, init_scale=8.0)

    def step():
        loss = sum(param.sin().sum() for param in params)
        scaler.scale(loss).backward()
        clip_grad_norm_(params, 100.0)
        grads = [param.grad for param in params]
        ops.scale_(grads, 20 / ops.l2norm(grads))
        scaler.step(optimizer)
        scaler.update()
        optimizer.step()
        optimizer.zero_grad()

    return optimizer, step


@pytest.fixture
def torch_log():
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    loggers = [logging.getLogger(name) for name in ("torch", "torch._dynamo")]
    for logger in loggers:
        logger.addHandler(handler)
    yield records
    for logger in loggers:
        logger.removeHandler(handler)


# Dynamo raises this one for itself at any graph break, and hides it.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # in torch 2.11
@every_kernel
def test_same_results_with_no_warning_and_no_recompiling(kind, device, torch_log):
    torch.compiler.reset()
    params = parameters(device)
    eager, eager_step = training_step(kind, params)
    compiled, step = training_step(kind, clones(params))
    step = torch.compile(step, backend=CompileCounter())
    for index in range(12):
        eager.param_groups[0]["lr"] = compiled.param_groups[0]["lr"] = 0.1 / (1 + index)
        eager_step()
        with torch._dynamo.config.patch(error_on_recompile=index >= 3):
            step()
    assert_same(compiled, eager)
    assert torch_log == []


def test_compiling_before_any_eager_call_is_silent_too():
    script = """
import torch, fused_optim
weights = torch.ones(4, requires_grad=True)
optimizer = fused_optim.FusedSGD([weights], lr=1.0)
@torch.compile(backend="aot_eager")
def step():
    weights.square().sum().backward()
    fused_optim.clip_grad_norm_([weights], 0.5)
    optimizer.step()
    optimizer.zero_grad()
step(), step()
print(round(weights[0].item(), 4))
"""
    result = python("-c", script)
    assert (result.stdout, result.stderr) == ("0.5\n", "")
