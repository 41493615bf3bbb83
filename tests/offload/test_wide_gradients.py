"""With grad_dtype=torch.float32, every kind of offload sums the micro-batches in float32."""

import pytest
import torch
from torch import nn

from fused_optim import FusedAdamW, offload_weights
from harness import assert_same, random


def trained(device, offload):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(24, 24) for _ in range(3))).to(device, torch.bfloat16)
    for param in model.parameters():
        param.grad_dtype = torch.float32
    if offload == "weights":
        offload_weights(model, device)
    optimizer = FusedAdamW(model.parameters(), offload=None if offload == "weights" else offload)
    for _ in range(2):
        optimizer.zero_grad()
        for batch in random((16, 4, 24), device, torch.bfloat16):
            model(batch).square().sum().backward()
        grads = [param.grad.clone() for param in model.parameters()]
        optimizer.step()
    return optimizer, grads


@pytest.mark.parametrize("offload", ["state", "gradients", "auto", "weights"])
def test_the_bits_of_a_run_without_offload(offloading, offload):
    (ours, grads), (resident, expected) = trained(offloading, offload), trained(offloading, None)
    assert_same(grads, expected)
    assert all(grad.dtype == torch.float32 and (grad != grad.bfloat16()).any() for grad in grads)
    assert_same(ours, resident)
