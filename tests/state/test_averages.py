"""ema_decay, ema_weight and ema_weights."""

import copy
import itertools
import pickle
import signal
import sys

import pytest
import torch
from torch.optim import swa_utils

from fused_optim import FusedSGD, rule
from harness import (
    ADAMW,
    INF,
    MODES,
    assert_same,
    clones,
    every_optimizer,
    give_grads,
    in_mode,
    parameters,
    params_of,
    random,
    snapshot,
    step_together,
    through_a_file,
    twin_of,
)
from models import train, twins

KEY = "average_fp32v1"
SHAPES = [(130, 211), (0, 3), (5, 7), (9000,), ()]


def masters(optimizer):
    return [optimizer.master_weight(param) for param in params_of(optimizer)]


def averages(optimizer):
    return [optimizer.ema_weight(param) for param in params_of(optimizer)]


def assert_averages(optimizer, plain, decays=(0.9, 0.3, 1.0, 0.0, 0.999)):
    """`plain` keeps no average, and must get the very same weights."""
    expected = masters(optimizer)
    for decay in decays:
        for group in optimizer.param_groups:
            group["ema_decay"] = decay
        step_together(optimizer, plain)
        assert_same(masters(optimizer), masters(plain))
        expected = [
            old.lerp(new, 1 - decay) for old, new in zip(expected, masters(plain), strict=True)
        ]
        torch.testing.assert_close(averages(optimizer), expected, rtol=3e-7, atol=3e-7)
        if decay == 0:
            assert_same(averages(optimizer), masters(plain))


@pytest.mark.cublas
@every_optimizer
@pytest.mark.parametrize("offload", [None, "state", "gradients"])
def test_every_optimizer(make, offloading, offload, small_chunks):
    params, options = parameters(offloading, torch.bfloat16, SHAPES), {"master_weights": True}
    optimizer = make(params, ema_decay=0.5, offload=offload, **options)
    assert_averages(optimizer, make(clones(params), offload=offload, **options))
    assert optimizer.state[params[0]][KEY].device.type == ("cpu" if offload else offloading)
    assert optimizer.ema_weight(params[0]).device == params[0].device


def test_every_format_keeps_a_float32_average(mode, backend):
    optimizer = in_mode(ADAMW, mode, backend, SHAPES, ema_decay=0.5)
    assert_averages(optimizer, twin_of(optimizer, ADAMW, mode))
    assert {entry[KEY].dtype for entry in optimizer.state.values()} == {torch.float32}


def test_other_dtypes_and_layouts(device):
    params = [random(99, device, dtype) for dtype in (torch.float64, torch.complex64, torch.half)]
    params += [random((9, 9), device)[::2].T, random(1030, device)[1:]]
    assert_averages(ADAMW(params, ema_decay=0.5), ADAMW(clones(params)))


@pytest.mark.cublas
def test_it_is_swa_utils_average(device):
    model, _ = twins(device)
    theirs = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    theirs.update_parameters(model)  # its first update only copies
    optimizer = ADAMW(model.parameters(), lr=1e-3, ema_decay=0.9)
    optimizer.register_step_post_hook(lambda *_: theirs.update_parameters(model))
    train(model, optimizer, steps=5)
    with optimizer.ema_weights():
        torch.testing.assert_close(
            model.state_dict(), theirs.module.state_dict(), rtol=1e-6, atol=1e-7
        )


def test_it_moves_without_a_learning_rate_and_not_on_a_skipped_step(device):
    params = parameters(device)
    optimizer = ADAMW(params, ema_decay=0.5, skip_nonfinite=True)
    step_together(optimizer)
    before, optimizer.param_groups[0]["lr"] = averages(optimizer), 0.0
    step_together(optimizer)
    halfway = [(old + param.detach()) / 2 for old, param in zip(before, params, strict=True)]
    torch.testing.assert_close(averages(optimizer), halfway)
    before, params[0].grad[0, 0] = snapshot(optimizer), INF
    optimizer.step()
    assert_same(optimizer, before)


def test_it_starts_from_the_weights_before_their_first_update(device):
    params = parameters(device, torch.bfloat16)
    optimizer = ADAMW(params, master_weights=True, ema_decay=1.0)
    optimizer.init_state()
    values = [random(param.shape, device) for param in params]
    for param, value in zip(params, values, strict=True):
        optimizer.set_master_weight(param, value)
    assert_same(averages(optimizer), values)
    step_together(optimizer, steps=2)
    assert_same(averages(optimizer), values)


def test_it_may_be_switched_on_and_off_and_differ_between_groups(device):
    first, second = params = parameters(device, torch.bfloat16, [(40,), (9, 9)])
    optimizer = ADAMW([{"params": [first]}, {"params": [second]}], master_weights=True)
    step_together(optimizer, steps=2)
    start, optimizer.param_groups[1]["ema_decay"] = optimizer.master_weight(second), 1.0
    step_together(optimizer)
    optimizer.param_groups[1]["ema_decay"] = None
    step_together(optimizer)
    assert_same(optimizer.ema_weight(second), start)
    with pytest.raises(ValueError, match="parameter 0 of group 0 has no average"):
        optimizer.ema_weight(first)
    own = first.detach().clone()
    with optimizer.ema_weights():
        assert_same(params, [own, start.bfloat16()])


def test_it_goes_on_when_sgd_starts_a_momentum_afresh():
    params = parameters()
    optimizer, start = FusedSGD(params, 0.1, dampening=0.5, ema_decay=1.0), clones(params)
    step_together(optimizer)
    optimizer.param_groups[0]["momentum"] = 0.9
    optimizer.init_state()
    assert_same(averages(optimizer), start)
    step_together(optimizer)
    assert_same(averages(optimizer), start)
    assert_same(optimizer.state[params[0]]["momentum_buffer"], params[0].grad)


def test_the_block_restores_everything_even_after_an_error(mode, device):
    optimizer = in_mode(ADAMW, mode, device, ema_decay=0.75)
    step_together(optimizer, steps=2)
    before, expected = snapshot(optimizer), [a.to(MODES[mode][0]) for a in averages(optimizer)]
    calls = [
        optimizer.step,
        optimizer.init_state,
        optimizer.ema_weights().__enter__,
        optimizer.step_in_backward().__enter__,
        lambda: optimizer.load_state_dict(optimizer.state_dict()),
        lambda: optimizer.set_master_weight(params_of(optimizer)[0], expected[0].float()),
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match="inside ema_weights"), optimizer.ema_weights():  # noqa: PT012
            assert_same(params_of(optimizer), expected)
            call()
        assert_same(optimizer, before)
    step_together(optimizer)


def test_autograd_and_autocast_see_the_swap():
    optimizer = ADAMW([weight := torch.nn.Parameter(torch.ones(2, 2))], lr=1.0, ema_decay=1.0)
    step_together(optimizer)
    loss = weight.square().sum()
    with torch.autocast("cpu"):
        own = weight @ weight
        with optimizer.ema_weights():
            assert (weight @ weight).eq(2).all()
        assert_same(weight @ weight, own)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_checkpoints(mode, device):
    optimizer = in_mode(ADAMW, mode, device, ema_decay=0.75)
    step_together(optimizer, steps=2)
    (resumed := twin_of(optimizer, ADAMW, mode)).load_state_dict(
        through_a_file(optimizer.state_dict(), "cpu")
    )
    step_together(optimizer, resumed, twin := copy.deepcopy(optimizer))
    assert_same(resumed, optimizer)
    assert_same(twin, optimizer)
    exported = optimizer.torch_state_dict()
    assert KEY not in exported["state"][0]
    assert "ema_decay" not in exported["param_groups"][0]


def test_a_checkpoint_without_averages_leaves_them_on_and_the_weights_may_come_later():
    step_together(theirs := torch.optim.AdamW(trained := parameters()))
    optimizer = ADAMW(params := parameters(), ema_decay=1.0)
    optimizer.load_state_dict(theirs.state_dict())
    for param, model in zip(params, trained, strict=True):
        param.data.copy_(model)
    step_together(optimizer)
    assert_same(averages(optimizer), trained)


@pytest.mark.cuda
def test_a_graph_follows_a_decay_that_is_a_tensor():
    params, decay = parameters("cuda"), torch.tensor(0.5, device="cuda")
    eager, graphed = ADAMW(params, ema_decay=0.5), ADAMW(clones(params), ema_decay=decay)
    step_together(eager, graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    eager.param_groups[0]["ema_decay"] = float(decay.fill_(0.75))
    eager.step()
    graph.replay()
    assert_same(graphed, eager)


def test_the_reports_count_it():
    step_together(optimizer := ADAMW(parameters(shapes=[(1000,)]), ema_decay=0.9))
    assert optimizer.memory_report()["by_key"][KEY] == 4000
    assert optimizer.cost_report() == {"passes": 1, "bytes": 36000, "bytes_per_element": 36}


@pytest.mark.parametrize("decay", [-0.1, 1.5, float("nan"), "0.9"])
def test_a_bad_decay(decay):
    with pytest.raises((TypeError, ValueError), match="ema_decay must be"):
        ADAMW(parameters(), ema_decay=decay)


def test_without_a_decay_there_is_nothing_to_lend():
    with (
        pytest.raises(ValueError, match="needs an optimizer with ema_decay"),
        ADAMW(parameters()).ema_weights(),
    ):
        pass


@pytest.mark.compiler
def test_a_rules_own_hyperparameter_of_that_name_wins():
    optimizer = rule()(lambda p, g, *, ema_decay=0.5: p - ema_decay)(
        [param := torch.zeros(3)], ema_decay=2.0
    )
    give_grads([param])
    optimizer.step()
    assert (param.tolist(), optimizer.state[param].keys()) == ([-2] * 3, {"step"})
    assert optimizer.torch_state_dict()["param_groups"][0]["ema_decay"] == 2


def zero_in_place(entry):
    entry["step"].zero_()


def replace_by_zero(entry):
    entry["step"] = 0


@pytest.mark.parametrize("reset", [zero_in_place, replace_by_zero])
def test_it_goes_on_when_the_count_is_reset(device, reset):
    optimizer = FusedSGD(params := parameters(device), lr=0.5, ema_decay=0.75)
    step_together(optimizer, steps=2)
    before = averages(optimizer)
    for entry in optimizer.state.values():
        reset(entry)
    resumed = FusedSGD(clones(params))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(averages(optimizer), before)
    step_together(optimizer, resumed, unpickled := pickle.loads(pickle.dumps(optimizer)))
    expected = [old.lerp(new, 0.25) for old, new in zip(before, masters(optimizer), strict=True)]
    for each in (optimizer, resumed, unpickled):
        torch.testing.assert_close(averages(each), expected)


@pytest.mark.parametrize(
    "read",
    [
        FusedSGD.state_dict,
        FusedSGD.torch_state_dict,
        pickle.dumps,
        copy.deepcopy,
        masters,
    ],
)
def test_no_checkpoint_can_be_made_while_the_model_holds_the_averages(read):
    step_together(optimizer := FusedSGD(parameters(), ema_decay=0.5))
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="inside ema_weights"):
        read(optimizer)


@pytest.mark.parametrize("block", ["ema_weights", "step_in_backward"])
def test_ctrl_c_at_any_call_on_entering_or_leaving_a_block_leaves_nothing_behind(ctrl_c, block):
    step_together(optimizer := FusedSGD(parameters(shapes=[3]), lr=0.5, ema_decay=0.5))
    optimizer.zero_grad()
    before = snapshot(optimizer)

    def interrupt(*_):
        if next(calls) == moment:
            ctrl_c()

    for moment in itertools.count():
        calls, kept, tracer = itertools.count(), None, sys.gettrace()
        try:
            sys.settrace(interrupt)
            with getattr(optimizer, block)():
                pass
        except KeyboardInterrupt as error:
            kept = error  # as a notebook keeps it, and with it the frames
        finally:
            sys.settrace(tracer)
        assert_same(optimizer, before)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        optimizer.step()
        if next(calls) <= moment:
            break
        assert kept
    assert moment > 20


def test_ctrl_c_interrupts_the_body_of_the_block_at_once(ctrl_c):
    optimizer = FusedSGD(parameters(), ema_decay=0.5)
    with optimizer.ema_weights(), pytest.raises(KeyboardInterrupt):
        ctrl_c()


def assert_warms_up(optimizer, first=1, steps=4):
    expected = averages(optimizer)
    for t in range(first, first + steps):
        step_together(optimizer)
        share = 1 - min(0.3, (1 + t) / (10 + t))
        expected = [
            old.lerp(new, share) for old, new in zip(expected, masters(optimizer), strict=True)
        ]
        torch.testing.assert_close(averages(optimizer), expected, rtol=3e-7, atol=3e-7)


@every_optimizer
def test_warm_up(make, device):
    assert_warms_up(make(parameters(device, shapes=SHAPES), ema_decay=0.3, ema_warmup=True))


@pytest.mark.parametrize("mode", ["master", "offloaded-to-cpu", "offloaded-to-gpu"])
def test_warm_up_counts_the_updates_of_the_average(offloading, mode):
    step_together(optimizer := in_mode(ADAMW, mode, offloading, skip_nonfinite=True), steps=3)
    optimizer.param_groups[0].update(ema_decay=0.3, ema_warmup=True)
    assert_warms_up(optimizer, steps=1)
    give_grads(params_of(optimizer), INF)
    optimizer.step()
    resumed = twin_of(optimizer, ADAMW, mode)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_warms_up(resumed, first=2)


def test_warm_up_of_an_average_that_has_begun():
    step_together(optimizer := ADAMW(parameters(), ema_decay=0.3))
    optimizer.param_groups[0]["ema_warmup"] = True
    assert_warms_up(optimizer, first=2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_warm_up_gives_the_average_of_diffusers():
    utils = pytest.importorskip("diffusers.training_utils")
    optimizer = ADAMW(params := parameters(), ema_decay=0.9, ema_warmup=True)
    theirs = utils.EMAModel(params, decay=0.9)
    theirs.step(params)  # its first call only copies the weights
    for _ in range(100):
        step_together(optimizer)
        theirs.step(params)
        torch.testing.assert_close(averages(optimizer), theirs.shadow_params)
