"""Elements pair up by logical index, and the user's own storage is written."""

import pytest
import torch

from fused_optim import ops
from harness import (
    ADAMW,
    Trial,
    assert_same,
    each_kind,
    every_kernel,
    give_grads,
    parameters,
    random,
)
from layouts import LAYOUTS

SHAPE = (4, 9, 1, 35)


@every_kernel
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_pair_of_layouts(kind, device, dtype, layout):
    params = [LAYOUTS[layout](random(SHAPE, device, dtype)) for _ in LAYOUTS]
    places = [(param.data_ptr(), param.stride()) for param in params]
    trial = Trial(kind, params, max_grad_norm=2.0)
    for _ in range(2):
        for param, arrange in zip(params, LAYOUTS.values(), strict=True):
            param.grad = arrange(random(SHAPE, device, dtype))
        trial.check_step()
    assert [(param.data_ptr(), param.stride()) for param in params] == places


@every_kernel
def test_a_strided_parameter_leaves_its_gaps_alone(kind, device):
    matrix = random((6, 40), device)
    gaps = matrix[:, 2::3].clone()
    Trial(kind, [matrix[:, 0::3], matrix[:, 1::3]]).run()
    assert_same(matrix[:, 2::3], gaps)


@every_kernel
def test_interleaved_dimensions_that_do_not_overlap(kind, device):
    Trial(kind, [random(20, device).as_strided((3, 2), (2, 3))]).run()


@each_kind(stands_for_kernels=True, multiplies=False)
def test_expanded_gradients(kind, device):
    """They have rank one, and Muon's iteration would fill the other directions with rounding."""
    trial = Trial(kind, parameters(device, shapes=[(6, 40), (50,)]))
    trial.params[0].grad = random(40, device).expand(6, 40)
    trial.params[1].grad = random((), device).expand(50)
    trial.check_step()


@every_kernel
def test_a_gradient_of_zeros_that_has_no_memory(kind, device):
    trial = Trial(kind, parameters(device), max_grad_norm=2.0)
    trial.run(steps=1)
    trial.params[0].grad = None
    trial.params[0].sgn().sum().backward()
    assert trial.params[0].grad._is_zerotensor()
    trial.check_step()
    grads = [param.grad for param in trial.params]
    assert_same(ops.l2norm(grads), ops.l2norm(grads[1:]))


@each_kind(stands_for_kernels=True, takes_complex=True, compiles=False)
def test_conjugate_views(kind, device):
    plain, conjugate = random(9, device, torch.complex64), random(9, device, torch.complex64).conj()
    trial = Trial(kind, [plain, conjugate])
    for _ in range(2):
        give_grads(trial.params)
        plain.grad = plain.grad.conj()
        trial.check_step()


def test_the_master_of_a_negated_view(device, dtype):
    Trial(ADAMW, [LAYOUTS["negated"](random(SHAPE, device, dtype))]).run()


@every_kernel
def test_parameters_of_a_plain_subclass(kind, device):
    class Tagged(torch.nn.Parameter):
        pass

    Trial(kind, [Tagged(random(50, device))]).run()


@every_kernel
def test_weights_that_move_between_steps(kind, device):
    trial = Trial(kind, [torch.nn.Parameter(random(SHAPE, device))])
    for layout in ("channels_last", "offset", "sliced", "contiguous"):
        trial.run(steps=1)
        trial.params[0].data = LAYOUTS[layout](trial.params[0].detach().contiguous())
    trial.run(steps=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda value: value.cpu().clone(),
        lambda value: value.double(),
        lambda value: value.T.contiguous().T if value.dim() == 2 else int(value),
    ],
    ids=["to the host", "widened", "transposed and int"],
)
@every_kernel
def test_state_that_a_trainer_replaced(kind, device, change):
    trial = Trial(kind, parameters(device, shapes=[(5, 7), (3, 3)]))
    trial.run()
    state = trial.optimizer.state
    for param in reversed(trial.params):
        state[param] = {key: change(value) for key, value in state.pop(param).items()}
    trial.run()
    assert {value.device.type for entry in state.values() for value in entry.values()} == {device}


@pytest.mark.parametrize(
    "cut",
    [
        lambda w: (w[:, :3], w[:, 2:]),
        lambda w: (w[1], w[:, 4]),
        lambda w: (w[::2], w[::3]),
        lambda w: (w[:, :2], w.view(torch.bfloat16)[:, 3]),
    ],
)
def test_strided_tensors_that_share_an_element_are_refused(cut, device):
    params = [torch.ones(2, device=device), *cut(whole := torch.ones(4, 6, device=device))]
    give_grads(params)
    with pytest.raises(ValueError, match=r"parameter 1 of group 0 and parameter 2 .* share memory"):
        ADAMW(params, master_weights=False).step()
    with pytest.raises(ValueError, match="at 1 and 2 share memory"):
        ops.scale_(params, 2.0)
    assert whole.eq(1).all()


def test_strided_parameters_may_interleave(device):
    whole = random((4, 6), device)
    Trial(ADAMW, [whole[:, :2], whole[:, 2::2], whole[::2, 3::2], whole[1, 3:4]]).run()
