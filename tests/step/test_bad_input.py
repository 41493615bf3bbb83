"""Bad input raises, names the parameter and the cause, writes nothing, and breaks nothing."""

import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fused_optim import clip_grad_norm_, ops
from fused_optim._runtime import cuda_graphs
from harness import (
    ADAMW,
    INF,
    LAMB,
    MOMENTUM,
    NAN,
    STATEFUL,
    Trial,
    assert_same,
    give_grads,
    parameters,
    random,
    snapshot,
    step_together,
)

ERRORS = (ValueError, TypeError, RuntimeError)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def fake(device):
    with FakeTensorMode():
        return torch.ones(4)


UNREADABLE = {
    "meta": (lambda device: torch.ones(4, device="meta"), "meta device"),
    "integer": (lambda device: torch.ones(4, dtype=torch.int32, device=device), "torch.int32"),
    "freed": (lambda device: freed(random(4, device)), "freed"),
    "freed view": (lambda device: freed(random(1004, device)[1000:]), "freed"),
    "sparse": (lambda device: random(4, device).to_sparse(), "sparse"),
    "fake": (fake, "FakeTensor"),
}
UNWRITABLE = {
    **UNREADABLE,
    "expanded": (lambda device: random(1, device).expand(4), "overlaps itself"),
    "unfolded": (lambda device: random(9, device).unfold(0, 3, 2), "overlaps itself"),
    "scattered": (lambda d: random(40, d).as_strided((3, 3), (4, 8)), "overlaps itself"),
    "8-bit": (lambda device: random(4, device).to(torch.float8_e5m2), "float8"),
    "zeros": (lambda device: torch._efficientzerotensor(4, device=device), "ZeroTensor"),
}


def assert_step_refused(trial, message):
    """Everything of the trial's own is as it was afterwards."""
    watched = ADAMW(trial.params)
    watched.state = trial.optimizer.state
    before, versions = snapshot(watched), [param._version for param in trial.params]
    with pytest.raises(ERRORS, match=message):
        trial.optimizer.step()
    assert_same(watched, before)
    assert [param._version for param in trial.params] == versions


def assert_group_refused(kind, device, bad, message):
    trial = Trial(kind, parameters(device))
    trial.optimizer.add_param_group({"params": bad})
    for _ in ("without state", "with state"):
        give_grads(trial.params)
        assert_step_refused(trial, message)
        group = trial.optimizer.param_groups.pop()
        trial.check_step()
        trial.optimizer.param_groups.append(group)


@pytest.mark.parametrize("name", UNWRITABLE)
def test_bad_parameters(kind, device, name):
    make, cause = UNWRITABLE[name]
    bad = make(device)
    bad.grad = bad.clone() if bad.is_sparse else bad.new_empty(bad.shape)
    assert_group_refused(kind, device, [bad], f"parameter 0 of group 1 .*{cause}")


@pytest.mark.parametrize("name", ["freed", "freed view", "sparse"])
def test_bad_gradients(kind, device, name):
    make, cause = UNREADABLE[name]
    param = random(4, device)
    param.grad = make(device)
    assert_group_refused(kind, device, [param], f"gradient of parameter 0 of group 1 .*{cause}")


def test_a_gradient_left_behind_by_its_parameter(kind, device):
    param = random(4, device)
    param.grad = random(4, device)
    param.data = random(9, device)
    assert_group_refused(kind, device, [param], r"gradient .* shape \(4,\), .* has \(9,\)")


def test_parameters_that_share_memory(kind, device):
    memory = random(100, device)
    bad = [memory[:60], memory[59:]]
    give_grads(bad)
    assert_group_refused(kind, device, bad, "parameter 0 of group 1 and parameter 1 of .* share")


def test_a_parameter_listed_twice(kind, device):
    param = random(4, device)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer = kind([param, param])
    with pytest.raises(ValueError, match="share memory"):
        step_together(optimizer)


def test_errors_use_the_parameters_name(kind):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3, sparse=True))
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match=r"parameter 0 \('0.weight'\) of group 0 .*sparse"):
        kind(model.named_parameters()).step()


@pytest.mark.parametrize("kind", STATEFUL, ids=str)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda value: value[:2], r"shape \(2, 7\)"),
        (lambda value: value.reshape(7, 5), r"shape \(7, 5\)"),
        (lambda value: value.long(), "torch.int64"),
        (lambda value: 0.5, "must be a tensor"),
    ],
)
def test_bad_state(kind, device, damage, cause):
    trial = Trial(kind, parameters(device)[::-1])
    trial.run()
    entry, key = trial.optimizer.state[trial.params[2]], kind.buffers[-1]
    good, entry[key] = entry[key], damage(entry[key])
    assert_step_refused(trial, f"'{key}' of parameter 2 of group 0 .*{cause}")
    entry[key] = good
    trial.run()


def test_a_step_count_shared_by_two_parameters(kind, device):
    trial = Trial(kind, parameters(device))
    trial.run()
    first, second, _ = trial.optimizer.state.values()
    second["step"] = first["step"]
    assert_step_refused(trial, "or their state, share memory")


BAD_OPTIONS = [
    *((ADAMW, key) for key in ("lr", "eps", "weight_decay")),
    *((MOMENTUM, key) for key in ("lr", "momentum", "dampening", "weight_decay")),
    *((LAMB, key) for key in ("lr", "eps", "weight_decay")),
]


def assert_option_refused(kind, key, value):
    with pytest.raises(ERRORS, match=key):
        kind(parameters(), **{key: value})
    with pytest.raises(ERRORS, match=key):
        kind([{"params": parameters(), key: value}])
    trial = Trial(kind, parameters())
    trial.run(steps=1)
    trial.optimizer.param_groups[0][key] = value
    assert_step_refused(trial, key)


@pytest.mark.parametrize(("kind", "key"), BAD_OPTIONS, ids=str)
@pytest.mark.parametrize("value", [-0.1, NAN, INF, "1e-3", None, torch.tensor(-1.0), torch.ones(2)])
def test_bad_hyperparameters(kind, key, value):
    assert_option_refused(kind, key, value)


@pytest.mark.parametrize("kind", [ADAMW, LAMB], ids=str)
@pytest.mark.parametrize("betas", [(1.0, 0.9), (0.9, -0.1), (0.9, NAN), (0.9,), 0.9, "ab"])
def test_bad_betas(kind, betas):
    assert_option_refused(kind, "betas", betas)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("max_grad_norm", -1.0),
        ("max_grad_norm", NAN),
        ("max_grad_norm", "1"),
        ("num_threads", 0),
        ("num_threads", 1.5),
        ("skip_nonfinite", "false"),
    ],
)
def test_bad_settings(kind, key, value):
    assert_option_refused(kind, key, value)


def test_a_flag_given_as_text():
    assert_option_refused(ADAMW, "amsgrad", "false")


def test_refused_keywords(kind):
    with pytest.raises(TypeError, match="learning_rate"):
        kind(parameters(), learning_rate=0.1)
    with pytest.raises(RuntimeError, match="differentiable"):
        kind(parameters(), differentiable=True)


def test_nesterov_needs_undampened_momentum():
    with pytest.raises(ValueError, match="Nesterov"):
        MOMENTUM(parameters(), nesterov=True)


def test_an_instruction_set_that_cannot_run(kind, monkeypatch):
    trial = Trial(kind, parameters())
    trial.run(steps=1)
    monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", "sse9")
    assert_step_refused(trial, "FUSED_OPTIM_CPU_ISA is 'sse9', .* only: scalar")


@pytest.mark.parametrize("name", UNREADABLE)
def test_norms_of_bad_tensors(device, name):
    make, cause = UNREADABLE[name]
    with pytest.raises(ERRORS, match=rf"tensors\[1\] .*{cause}"):
        ops.l2norm([random(4, device), make(device)])


@pytest.mark.parametrize("name", UNWRITABLE)
def test_scaling_bad_tensors(device, name):
    make, cause = UNWRITABLE[name]
    good = torch.ones(4, device=device)
    with pytest.raises(ERRORS, match=rf"tensors\[1\] .*{cause}"):
        ops.scale_([good, make(device)], 2.0)
    assert good.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.l2norm([x, None]), r"tensors\[1\] must be a tensor"),
        (lambda x: ops.scale_([x], "2"), "factor"),
        (lambda x: ops.scale_([x], x), "factor must have one"),
        (lambda x: ops.scale_([x], 2.0, out=[]), "out has 0 tensors"),
        (lambda x: ops.scale_([x], 2.0, out=[x.new_ones(2, 2)]), r"out\[0\] .* shape \(2, 2\)"),
        (lambda x: ops.scale_([x, x], 2.0), "at 0 and 1 share memory"),
        (lambda x: ops.scale_([x[1:]], 2.0, out=[x[:-1]]), "share memory"),
        (lambda x: ops.scale_([x[:2], x[2:]], 2.0, out=[x[2:], x.new_ones(2)]), "share memory"),
        (lambda x: clip_grad_norm_([x], -1.0), "max_norm"),
        (lambda x: clip_grad_norm_([x], NAN), "max_norm"),
        (lambda x: clip_grad_norm_([x], 1.0, NAN), "norm_type"),
    ],
)
def test_bad_arguments_to_ops(device, call, message):
    tensor = torch.ones(4, device=device)
    with pytest.raises(ERRORS, match=message):
        call(tensor)
    assert tensor.tolist() == [1] * 4


@pytest.mark.parametrize("call", ["step", "l2norm", "scale_"])
def test_an_error_keeps_no_tensor_that_a_capture_would_own(call, monkeypatch):
    tensors, made, empty_like = [torch.ones(8)[::2], torch.ones(2)], [], torch.empty_like
    give_grads(tensors)
    optimizer = ADAMW(tensors)
    freed(tensors[1])

    def watched(*args, **kwargs):
        made.append(weakref.ref(tensor := empty_like(*args, **kwargs)))
        return tensor

    monkeypatch.setattr(torch, "empty_like", watched)
    monkeypatch.setattr(cuda_graphs, "allocates_on_replay", lambda: True)
    calls = {
        "step": optimizer.step,
        "l2norm": lambda: ops.l2norm(tensors),
        "scale_": lambda: ops.scale_(tensors, 2.0),
    }
    with pytest.raises(RuntimeError) as caught:
        calls[call]()
    assert {reference() is None for reference in made} == {True}
    caught.match("freed")


@pytest.mark.parametrize("shape", [(4000,), (2, 2, 2, 2, 2, 125)], ids=["1-d", "6-d"])
@pytest.mark.parametrize("victim", ["gradient", "parameter", "exp_avg_sq"])
@pytest.mark.parametrize("remaining", [16, 15996])
def test_a_storage_that_shrinks_between_steps(shape, victim, remaining, device):
    optimizer = ADAMW(params := parameters(device, shapes=[(3,), shape]))
    step_together(optimizer, steps=2)
    tensors = {"gradient": params[1].grad, "parameter": params[1], **optimizer.state[params[1]]}
    tensors[victim].untyped_storage().resize_(remaining)
    before, message = params[0].clone(), f"its storage has {remaining} of 16000 bytes"
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    with pytest.raises(RuntimeError, match=message):
        ops.l2norm([tensors[victim]])
    assert_same(params[0], before)
