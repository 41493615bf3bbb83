"""The module advances autograd's version counters itself, where it has found them."""

import pytest
import torch

from fused_optim import _C
from harness import python


class Subclass(torch.Tensor):
    pass


def test_each_tensor_and_its_views_advance_by_one(device):
    def new():
        return torch.ones(4, device=device)

    bases = [new(), torch.nn.Parameter(new()), new().as_subclass(Subclass), new(), new()[:0]]
    bases[3].add_(1)
    before, bystander = [each._version for each in bases], bases[0].data
    _C.increment_versions([bases[0][1:], *bases[1:]])
    assert [each._version for each in bases] == [version + 1 for version in before]
    assert bystander._version == 0


def test_a_tensor_made_in_inference_mode_has_no_counter(device):
    other = torch.ones(4, device=device)
    with torch.inference_mode():
        _C.increment_versions([torch.ones(4, device=device), other])
    assert other._version == 1


def test_anything_but_a_tensor_is_refused():
    with pytest.raises(RuntimeError, match="tensor"):
        _C.increment_versions([None])


@pytest.mark.parametrize(
    ("prelude", "calls"),
    [
        ("os.environ['FUSED_OPTIM_TORCH_INTERNALS'] = '1'", 0),
        ("os.environ['FUSED_OPTIM_TORCH_INTERNALS'] = '0'", 1),
        ("torch.Tensor.detach = torch.Tensor.clone", 1),
        ("mode = torch.inference_mode(); mode.__enter__()", 1),
    ],
)
def test_torch_is_called_only_if_the_probe_has_failed(prelude, calls):
    program = f"""
import os, torch
from unittest import mock
tensor, graph = torch.ones(2), torch.autograd.graph
graph.increment_version = spy = mock.Mock(wraps=graph.increment_version)
{prelude}
from fused_optim import _C
spy.reset_mock()
_C.increment_versions([tensor])
print(tensor._version, spy.call_count)
"""
    assert python("-c", program).stdout.split() == ["1", str(calls)]
