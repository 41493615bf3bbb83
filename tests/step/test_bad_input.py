"""Bad input raises, names the parameter and the cause, writes nothing, and breaks nothing."""

import inspect
import itertools
import re
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode

import reference
from fused_optim import clip_grad_norm_, ops
from fused_optim._optimizers.base import spec_of
from fused_optim._runtime import cuda_graphs
from harness import (
    ADAMW,
    INF,
    MOMENTUM,
    NAN,
    TABLE,
    Trial,
    assert_same,
    cases,
    each_kind,
    every_class,
    every_kernel,
    give_grads,
    kinds,
    parameters,
    random,
    snapshot,
    step_together,
)

ERRORS = (ValueError, TypeError, RuntimeError)
SHAPE = (2, 2)  # every rule takes a matrix


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def fake(device):
    with FakeTensorMode():
        return torch.ones(SHAPE)


UNREADABLE = {
    "meta": (lambda device: torch.ones(SHAPE, device="meta"), "meta device"),
    "integer": (lambda device: torch.ones(SHAPE, dtype=torch.int32, device=device), "torch.int32"),
    "freed": (lambda device: freed(random(SHAPE, device)), "freed"),
    "freed view": (lambda device: freed(random(1004, device)[1000:].view(SHAPE)), "freed"),
    "sparse": (lambda device: random(SHAPE, device).to_sparse(), "sparse"),
    "fake": (fake, "FakeTensor"),
}
UNWRITABLE = {
    **UNREADABLE,
    "expanded": (lambda device: random(1, device).expand(SHAPE), "overlaps itself"),
    "unfolded": (lambda device: random(9, device).unfold(0, 3, 2), "overlaps itself"),
    "scattered": (lambda d: random(40, d).as_strided((3, 3), (4, 8)), "overlaps itself"),
    "8-bit": (lambda device: random(SHAPE, device).to(torch.float8_e5m2), "float8"),
    "zeros": (lambda device: torch._efficientzerotensor(SHAPE, device=device), "ZeroTensor"),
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
    trial = Trial(kind, parameters(device, shapes=[(5, 7), (1, 1100)]))
    trial.optimizer.add_param_group({"params": bad})
    for _ in ("without state", "with state"):
        give_grads(trial.params)
        assert_step_refused(trial, message)
        group = trial.optimizer.param_groups.pop()
        trial.check_step()
        trial.optimizer.param_groups.append(group)


@pytest.mark.parametrize("name", UNWRITABLE)
@every_class
def test_bad_parameters(kind, device, name):
    make, cause = UNWRITABLE[name]
    bad = make(device)
    bad.grad = bad.clone() if bad.is_sparse else bad.new_empty(bad.shape)
    assert_group_refused(kind, device, [bad], f"parameter 0 of group 1 .*{cause}")


@each_kind(takes_complex=False)
def test_complex_parameters(kind, device):
    with pytest.raises(ERRORS, match=r"parameter 0 of group 0 .*complex"):
        step_together(kind(parameters(device, torch.complex64)))


@pytest.mark.parametrize("name", ["freed", "freed view"])
@every_class
def test_bad_gradients(kind, device, name):
    make, cause = UNREADABLE[name]
    param = random(SHAPE, device)
    param.grad = make(device)
    assert_group_refused(kind, device, [param], f"gradient of parameter 0 of group 1 .*{cause}")


@pytest.mark.parametrize(
    "kind", cases(k for k in TABLE if spec_of(k.cls).moves_unused_rows is None)
)
def test_sparse_gradients(kind, device):
    param = random(SHAPE, device)
    param.grad = random(SHAPE, device).to_sparse()
    assert_group_refused(kind, device, [param], "gradient of parameter 0 of group 1 is sparse")


@every_class
def test_a_gradient_left_behind_by_its_parameter(kind, device):
    param = random(SHAPE, device)
    param.grad = random(SHAPE, device)
    param.data = random((3, 3), device)
    assert_group_refused(kind, device, [param], r"gradient .* shape \(2, 2\), .* has \(3, 3\)")


@every_class
def test_parameters_that_share_memory(kind, device):
    memory = random(100, device)
    bad = [memory[:60].view(6, 10), memory[59:].view(1, 41)]
    give_grads(bad)
    assert_group_refused(kind, device, bad, "parameter 0 of group 1 and parameter 1 of .* share")


@every_class
def test_a_parameter_listed_twice(kind, device):
    param = random(SHAPE, device)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer = kind([param, param])
    with pytest.raises(ValueError, match="share memory"):
        step_together(optimizer)


@every_class
def test_errors_use_the_parameters_name(kind):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3))
    model[0].weight.grad = freed(torch.ones(5, 3))
    with pytest.raises(RuntimeError, match=r"parameter 0 \('0.weight'\) of group 0 .*freed"):
        kind(model.named_parameters()).step()


@pytest.mark.parametrize("kind", cases(kind for kind in TABLE if kind.buffers))
def test_bad_state(kind, device):
    trial = Trial(kind, parameters(device, shapes=[(3, 3), (1, 9), (5, 37)]))
    trial.run()
    entry = trial.optimizer.state[trial.params[2]]
    for key in kind.buffers:
        good = entry[key]
        shapes = [(*good.shape, 2), (37, 5), (2, 37)]
        damages = [(good.new_ones(shape), re.escape(f"shape {shape}")) for shape in shapes]
        for entry[key], cause in [
            *damages,
            (good.long(), "torch.int64"),
            (0.5, "must be a tensor"),
        ]:
            assert_step_refused(trial, f"'{key}' of parameter 2 of group 0 .*{cause}")
        entry[key] = good
    trial.run()


@every_class
def test_a_step_count_shared_by_two_parameters(kind, device):
    trial = Trial(kind, parameters(device))
    trial.run()
    pairs = itertools.combinations(trial.optimizer.state.values(), 2)
    # A count on another device would be copied to its parameter's state, and so not be shared.
    first, second = next((a, b) for a, b in pairs if a["step"].device == b["step"].device)
    second["step"] = first["step"]
    assert_step_refused(trial, "or their state, share memory")


def assert_option_refused(kind, key, value):
    with pytest.raises(ERRORS, match=key):
        kind(parameters(), **{key: value})
    with pytest.raises(ERRORS, match=key):
        kind([{"params": parameters(), key: value}])
    trial = Trial(kind, parameters())
    trial.run(steps=1)
    trial.set_option(key, value)
    assert_step_refused(trial, key)


def numbers_of(kind):
    """The hyperparameters that must be finite and not negative."""
    keys = {"lr", "eps", "weight_decay", "momentum", "dampening", "lr_decay"}
    options = {**reference.DEFAULTS[kind.rule], **kind.options}
    taken = keys & inspect.signature(kind.cls).parameters.keys()
    return sorted(key for key in taken if not isinstance(options[key], tuple))


def has_betas(kind):
    return "betas" in reference.DEFAULTS[kind.rule]


@every_class
def test_hyperparameters_that_are_no_numbers(kind):
    for key in numbers_of(kind):
        for value in (NAN, "1e-3", None, torch.ones(2)):
            assert_option_refused(kind, key, value)
    for betas in [(0.9, NAN), (0.9,), 0.9, "ab"] if has_betas(kind) else []:
        assert_option_refused(kind, "betas", betas)


@every_class
def test_hyperparameters_out_of_range(kind):
    """In a user's rule, we know the range of the learning rate and of nothing else."""
    for key in numbers_of(kind) if kind.is_shipped else ["lr"]:
        for value in (-0.1, INF, torch.tensor(-1.0)):
            assert_option_refused(kind, key, value)


@pytest.mark.parametrize("kind", cases(filter(has_betas, kinds(is_shipped=True))))
def test_betas_out_of_range(kind):
    first, *others = {**reference.DEFAULTS[kind.rule], **kind.options}["betas"]
    assert_option_refused(kind, "betas", (1.0, *others))
    assert_option_refused(kind, "betas", (first, *others[:-1], -0.1))


@every_class
def test_bad_settings(kind):
    for key, value in (
        ("max_grad_norm", -1.0),
        ("max_grad_norm", NAN),
        ("max_grad_norm", "1"),
        ("num_threads", 0),
        ("num_threads", 1.5),
        ("skip_nonfinite", "false"),
    ):
        assert_option_refused(kind, key, value)


def test_a_flag_given_as_text():
    assert_option_refused(ADAMW, "amsgrad", "false")


@every_class
def test_refused_keywords(kind):
    with pytest.raises(TypeError, match="learning_rate"):
        kind(parameters(), learning_rate=0.1)
    with pytest.raises(RuntimeError, match="differentiable"):
        kind(parameters(), differentiable=True)


def test_nesterov_needs_undampened_momentum():
    with pytest.raises(ValueError, match="Nesterov"):
        MOMENTUM(parameters(), nesterov=True)


@every_kernel
def test_an_instruction_set_that_cannot_run(kind, monkeypatch):
    trial = Trial(kind, parameters())
    trial.run(steps=1)
    monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", "sse9")
    assert_step_refused(trial, "FUSED_OPTIM_CPU_ISA is 'sse9', .* only: scalar")


@pytest.mark.parametrize("name", [name for name in UNREADABLE if name != "sparse"])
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
