import pytest
import torch

import late_queues
from fused_optim._weights import saved

LATE = {"prompt": (), "late": ("inward", "kernels", "outward")}


@pytest.fixture(autouse=True)
def _exact(monkeypatch, guarding):
    """Small activations travel too, new memory holds NaN, and a GPU's results repeat."""
    monkeypatch.setattr(saved, "SMALLEST_BYTES", 1)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=LATE)
def linked(request, device, monkeypatch):
    """A device, once with copies that are prompt and once with copies that fall behind."""
    late_queues.delay(monkeypatch, *LATE[request.param])
    return device


@pytest.fixture
def late(device, monkeypatch):
    late_queues.delay(monkeypatch, *LATE["late"])
    return device
