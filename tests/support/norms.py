"""What `optimizer.statistics()` should give, taken with torch in float64."""

import contextlib

import torch

from harness import params_of
from meshes import whole


def _wide(tensor):
    return whole(tensor).to(torch.promote_types(tensor.dtype, torch.float64), copy=True)


def weights_of(optimizer):
    return [_wide(optimizer.master_weight(param)) for param in params_of(optimizer)]


@contextlib.contextmanager
def norms_around(optimizer):
    """Gives a dict, which is filled in once the block has taken its step."""
    expected, before = {}, weights_of(optimizer)
    yield expected
    after = weights_of(optimizer)
    tensors = {
        "grad_norm": [
            torch.zeros(()) if p.grad is None else _wide(p.grad) for p in params_of(optimizer)
        ],
        "update_norm": [new - old for new, old in zip(after, before, strict=True)],
        "weight_norm": after,
    }
    for key, each in tensors.items():
        expected[key] = torch.tensor([float(torch.linalg.vector_norm(tensor)) for tensor in each])


def assert_statistics(optimizer, expected):
    table = optimizer.statistics()
    assert len(table.pop("name")) == len(params_of(optimizer))
    torch.testing.assert_close(
        table, expected, rtol=3e-7, atol=0, equal_nan=True, check_device=False
    )
