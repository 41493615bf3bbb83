"""A hidden step of Adam writes the weights first, and the state behind the next backward pass."""

import pytest
import torch

from fused_optim import FusedAdam, FusedAdamW, offload_weights
from fused_optim._step.hidden import Pace
from harness import MODES, assert_same, through_a_file
from streamed import Net, Tied, batch, pair, train

BLOCKS = 7  # of Net


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_no_result_depends_on_the_share(backend, gate, mode, share):
    dtype, options = MODES[mode]
    models = pair(Tied("non-reentrant").to(dtype), backend)
    optimizers = [FusedAdamW(m.parameters(), ema_decay=0.9, **options) for m in models]
    optimizers[0]._core.pace.share = share
    for each in zip(models, optimizers, strict=True):
        train(*each, backend)
    assert_same(*optimizers)
    assert (gate.caught_up > 0, gate.caught_up == gate.updated) == (share > 0, share == 1)


@pytest.mark.parametrize(
    ("options", "is_put_off"),
    [
        ({}, True),
        ({"weight_decay": 0.1, "decoupled_weight_decay": False}, False),
        ({"amsgrad": True}, False),
    ],
)
def test_state_that_depends_on_the_old_weights_is_not_put_off(late, gate, options, is_put_off):
    models, optimizers = pair(Net(), late), []
    for model in models:
        gains = [param for name, param in model.named_parameters() if "gain" in name]
        others = [param for name, param in model.named_parameters() if "gain" not in name]
        optimizers.append(FusedAdam([{"params": others}, {"params": gains, **options}]))
        train(model, optimizers[-1], late)
    assert_same(*optimizers)
    assert gate.caught_up == gate.updated - (0 if is_put_off else 2 * 4)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_forward_waits_for_no_state_and_backward_waits_block_by_block(device, gate, is_resumed):
    model = offload_weights(Net(), device)
    train(model, optimizer := FusedAdamW(model.parameters()), device, steps=1)
    if is_resumed:
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    train(model, optimizer, device, steps=1)
    seen = []
    for layer in model.layers:
        layer.up.register_full_backward_pre_hook(lambda *_: seen.append(gate.caught_up))
    loss = model(batch(device))
    assert (gate.updated, gate.caught_up) == (BLOCKS, 0)
    loss.backward()
    assert seen == sorted(set(seen))
    assert seen[-1] < gate.caught_up == BLOCKS


def test_the_gradients_keep_their_memory(device, gate):
    model, addresses = offload_weights(Net(), device), set()
    optimizer = FusedAdamW(model.parameters())
    for _ in range(4):
        model(batch(device)).backward()
        addresses.add(tuple(param.grad.data_ptr() for param in model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
    assert len(addresses) == 1


def test_weights_may_be_replaced_before_the_state_is_written(late, gate):
    models, optimizers = pair(Net().bfloat16(), late), []
    for model in models:
        optimizers.append(FusedAdamW(model.parameters()))
        train(model, optimizers[-1], late, steps=2)
        for param in model.parameters():
            param.data = torch.full_like(param, torch.inf)
        assert gate.caught_up == 0
    assert_same(*(each.state_dict()["state"] for each in optimizers))


def test_an_error_in_writing_the_state_is_raised_in_backward(device, gate):
    gate.fails_at = BLOCKS + 2
    model = offload_weights(Net(), device)
    train(model, optimizer := FusedAdamW(model.parameters()), device, steps=2)
    loss = model(batch(device))
    with pytest.raises(RuntimeError, match="failed after step"):
        loss.backward()
    with pytest.raises(RuntimeError, match="not whole"):
        optimizer.step()


@pytest.mark.parametrize("hidden_share", [0.0, 0.3, 0.7, 2.0])
def test_the_share_settles_near_what_backward_can_hide(hidden_share):
    pace, shares = Pace(), []
    for _ in range(30):
        pace.note(pace.share, max(pace.share - hidden_share, 0))
        shares.append(pace.share)
    best = min(hidden_share, 1)
    assert all(best - 1e-9 <= share <= best + 0.1 + 1e-9 for share in shares[1:])


def test_one_step_that_is_waited_for_changes_nothing():
    pace = Pace()
    for waiting in (0, 1, 0):
        pace.note(1, waiting)
        assert pace.share == 1


@pytest.mark.parametrize("waits", [False, True])
def test_a_loop_that_waits_for_the_state_puts_less_off(device, monkeypatch, gate, waits):
    noted = []
    monkeypatch.setattr(Pace, "note", lambda _, *seconds: noted.append(seconds))
    model = offload_weights(Net(), device)
    train(model, optimizer := FusedAdamW(model.parameters()), device, steps=2)
    if not waits:
        gate.open()
    optimizer.state_dict()
    [(writing, waiting)] = noted
    assert writing > 0
    assert (waiting > 0) == waits
