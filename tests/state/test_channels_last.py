"""8-bit state of channels_last weights, whose blocks follow memory."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from checkpoints import channels_last as released
from fused_optim.distributed import load_optimizer
from harness import ADAMW, STATE_ERRORS, STATEFUL, assert_same, clones, random, step_together
from harness import through_a_file as saved

SHAPES = {torch.channels_last: (9, 35, 5, 3), torch.channels_last_3d: (7, 11, 3, 4, 5)}


def filters(layout, device="cpu"):
    return torch.nn.Parameter(random(SHAPES[layout], device).contiguous(memory_format=layout))


def plain_state(optimizer):
    return optimizer.torch_state_dict("cpu")["state"]


@pytest.mark.parametrize("kind", STATEFUL, ids=str)
@pytest.mark.parametrize("layout", SHAPES, ids=str)
def test_they_get_the_bits_of_a_row_major_tensor_in_the_same_memory(kind, layout, device):
    param = filters(layout, device)
    moved = param.detach().movedim(1, -1).clone()
    ours, flat = kind([param], state_dtype="int8"), kind([moved], state_dtype="int8")
    for _ in range(3):
        param.grad = random(param.shape, device)
        moved.grad = param.grad.movedim(1, -1)
        ours.step()
        flat.step()
    assert_same(param.detach().movedim(1, -1), moved)
    for name in kind.buffers:
        assert_same(
            ours.state[param][f"{name}_q8clv1_scales"], flat.state[moved][f"{name}_q8v1_scales"]
        )
        assert_same(plain_state(ours)[0][name].movedim(1, -1), plain_state(flat)[0][name])


def test_a_checkpoint_that_has_lost_its_strides_resumes_exactly(device):
    unbroken = ADAMW([param := filters(torch.channels_last, device)], state_dtype="int8")
    step_together(unbroken, steps=2)
    checkpoint = saved(unbroken.state_dict())
    checkpoint["state"][0] = {key: v.contiguous() for key, v in checkpoint["state"][0].items()}
    resumed = ADAMW(clones([param]), state_dtype="int8")
    resumed.load_state_dict(checkpoint)
    step_together(unbroken, resumed, steps=2)
    assert_same(resumed, unbroken)


def test_the_state_follows_a_change_of_layout(device):
    optimizer = ADAMW(
        [param := filters(torch.channels_last, device)], state_dtype="int8", betas=(1 - 2**-20,) * 2
    )
    step_together(optimizer)
    for layout, key in ((torch.contiguous_format, "q8v1"), (torch.channels_last, "q8clv1")):
        before = plain_state(optimizer)[0]["exp_avg"]
        param.data = param.data.contiguous(memory_format=layout)
        param.grad = torch.zeros_like(param)
        optimizer.step()
        assert {name for name in optimizer.state[param] if name.endswith(key)} == {
            f"exp_avg_{key}",
            f"exp_avg_sq_{key}",
        }
        after = plain_state(optimizer)[0]["exp_avg"]
        torch.testing.assert_close(after, before, rtol=2 * STATE_ERRORS[torch.int8], atol=0)


def test_the_bfloat16_state_of_the_first_release_is_converted():
    model, optimizer = released.untrained()
    load_optimizer(model, optimizer, released.FOLDER)
    state = plain_state(optimizer)
    assert "exp_avg_q8clv1" in optimizer.state[model[0].weight]
    expected = {"plain": {str(i): {k: v * 0 for k, v in e.items()} for i, e in state.items()}}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(expected, checkpoint_id=released.FOLDER)
    torch.testing.assert_close(
        state[0], expected["plain"]["0"], rtol=STATE_ERRORS[torch.int8], atol=0
    )
    assert_same(state[1], expected["plain"]["1"])
