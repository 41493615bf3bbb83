"""Tensors that resemble one already seen are read from torch's own fields, with the same result."""

import os

import pytest
import torch

from fused_optim import _C, ops
from harness import ADAMW, SGD, Trial, assert_same, parameters, python, random


def test_it_is_used_on_the_releases_that_it_was_checked_against():
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    is_allowed = os.environ.get("FUSED_OPTIM_TORCH_INTERNALS") != "0"
    assert (release <= (2, 16) and is_allowed) == _C.READS_TENSOR_FIELDS


@pytest.mark.parametrize(
    "prelude",
    [
        "torch.__version__ = '2.99.0'",
        "torch.Tensor._lazy_clone = torch.Tensor.clone",
        "import os; os.environ['FUSED_OPTIM_TORCH_INTERNALS'] = '0'",
    ],
)
def test_a_torch_that_is_newer_fails_a_check_or_is_switched_off_is_left_to_dlpack(prelude):
    check = "assert not _C.READS_TENSOR_FIELDS; __main__.main()"
    result = python("-c", f"import torch; {prelude}; from fused_optim import _C, __main__; {check}")
    assert "step ok" in result.stdout


def test_copy_on_write_twins_keep_their_values(device):
    trial = Trial(ADAMW, parameters(device))
    trial.run()
    state = [value for entry in trial.optimizer.state.values() for value in entry.values()]
    written = [*(param.detach() for param in trial.params), *state]
    values = [tensor.clone() for tensor in written]
    twins = [torch._lazy_clone(tensor) for tensor in written]
    trial.optimizer.step()
    assert_same(twins, values)
    assert not any(map(torch.equal, written, values))


def test_storage_that_torch_forbids_writing_to(device):
    trial = Trial(ADAMW, parameters(device, shapes=[(5,), (7,)]))
    trial.run()
    values = trial.params[0].clone()
    torch._C._set_throw_on_mutable_data_ptr(trial.params[1])
    with pytest.raises(TypeError, match="cannot take parameter 1"):
        trial.optimizer.step()
    assert_same(trial.params[0], values)


def test_storage_that_is_freed_and_comes_back_elsewhere(device):
    trial = Trial(ADAMW, [random(1010, device)[10:]])
    trial.run()
    [param] = trial.params
    values, storage = param.clone(), param.untyped_storage()
    storage.resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        trial.optimizer.step()
    squatter = torch.ones(1010, device=device)
    storage.resize_(4 * 1010)
    param.copy_(values)
    trial.run()
    assert squatter.eq(1).all()


@pytest.mark.parametrize("dimensions", range(9))
def test_any_number_of_dimensions(device, dtype, dimensions):
    """torch holds up to five in the tensor itself."""
    backwards = list(reversed(range(dimensions)))
    Trial(SGD, [random((2,) * dimensions, device, dtype).permute(backwards)]).run()


def test_a_tensor_that_changes_in_place(device):
    trial = Trial(SGD, parameters(device, shapes=[(4, 6)]))
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.float32):
        trial.run(steps=2)
        trial.params[0].grad = None
        trial.params[0].data = random(50, device, dtype)[3:38].view(7, 5).T
    trial.run(steps=2)


def test_a_dtype_of_the_same_width_is_not_mistaken(device):
    tensor = random(8, device)
    ops.l2norm([tensor, tensor])
    for _ in range(2):
        with pytest.raises(TypeError, match="int32"):
            ops.l2norm([tensor.view(torch.int32)])
