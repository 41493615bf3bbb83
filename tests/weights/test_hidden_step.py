"""The step of weights on the host goes on after step() has returned, and nobody can tell."""

import copy
import os
import pickle
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

import fused_optim
from fused_optim import _C, FusedAdamW, FusedLAMB, FusedMuon, FusedSGD, offload_weights, ops
from fused_optim._tensors import guards, results
from harness import (
    MODES,
    NAN,
    assert_same,
    each_kind,
    every_optimizer,
    python,
    snapshot,
    through_a_file,
)
from streamed import BUILDS, Net, Tied, assert_alike, batch, pair, train


def after_a_step(device, gate, make=FusedAdamW, before=lambda model, optimizer: None, **options):
    """Two models, each with its optimizer and what `before` gave. The first's step is under way."""
    runs = []
    for model in pair(Net(), device):
        train(model, optimizer := make(model.parameters(), **options), device, steps=1)
        model(batch(device)).backward()
        kept = before(model, optimizer)
        optimizer.step()
        runs.append((model, optimizer, kept))
    return runs


@each_kind(stands_for_kernels=True, is_elementwise=True)
@pytest.mark.parametrize("mode", ["master", "stochastic-int8", "master-int4", "offloaded-to-cpu"])
def test_the_weights_are_those_of_a_resident_run(late, gate, kind, mode):
    dtype, options = MODES[mode]
    models = pair(Tied("non-reentrant").to(dtype), late)
    optimizers = [kind(m.parameters(), max_grad_norm=0.5, ema_decay=0.9, **options) for m in models]
    assert_same(*(train(*each, late) for each in zip(models, optimizers, strict=True)))
    assert_same(*optimizers)
    torch.testing.assert_close(*(each.grad_norm.cpu() for each in optimizers))
    assert gate.updated > 0


@every_optimizer
def test_every_rule(late, gate, make):
    models = pair(Tied(), late)
    for model in models:
        train(model, make(model.parameters(), lr=1e-3, max_grad_norm=0.5), late, steps=2)
    tolerance = {"atol": 1e-4, "rtol": 0} if make.multiplies else {}
    weights = (model.state_dict() for model in models)
    torch.testing.assert_close(*weights, check_device=False, **tolerance)


@pytest.mark.parametrize("build", BUILDS, ids=lambda build: build.__name__)
@pytest.mark.parametrize("gpu_bytes", [0, None])
def test_every_build(late, gate, build, gpu_bytes):
    models = pair(build("reentrant"), late, gpu_bytes=gpu_bytes)
    for model in models:
        train(model, FusedAdamW(model.parameters(), lr=0.01), late, steps=4)
    assert_alike(*models)


@pytest.mark.cuda
def test_iterations_that_take_turns_on_two_streams():
    models = pair(Tied("non-reentrant"), "cuda", gpu_bytes=None)
    for model in models:
        optimizer = FusedAdamW(model.parameters(), lr=0.01)
        streams = torch.cuda.current_stream(), torch.cuda.Stream()
        for step in range(4):
            streams[step % 2].wait_stream(streams[1 - step % 2])
            with streams[step % 2]:
                torch.cuda._sleep(10**7)
                model(batch("cuda", step)).backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.cuda.synchronize()
    assert_alike(*models)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {}])
def test_torchs_own_optimizer_and_clipping(late, options):
    models = pair(Net(), late)
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, **options)
        optimizer.register_step_pre_hook(
            lambda *_, model=model: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) and None
        )
        train(model, optimizer, late)
    torch.testing.assert_close(*(model.state_dict() for model in models), check_device=False)


def test_the_usual_loop_does_not_wait_and_forward_waits_block_by_block(device, gate):
    (model, optimizer, _), _ = after_a_step(device, gate)
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    optimizer.zero_grad()
    model.zero_grad()
    assert sum(p.numel() for p in model.train().parameters() if p.requires_grad and p.is_cpu) > 0
    assert gate.updated == 0
    seen = []
    for layer in model.layers:
        layer.up.register_forward_hook(lambda *_: seen.append(gate.updated))
    model(batch(device))
    assert seen == [2, 3, 4, 5]


def test_blocks_are_updated_in_the_order_in_which_forward_needs_them(device, gate):
    class Backwards(Net):
        def body(self, x):
            return self.layers[1](self.layers[3](x))

    model = offload_weights(Backwards(), device)
    train(model, FusedAdamW(model.parameters()), device, steps=2)
    model.layers[3].gain.sum()
    assert gate.updated == 2


def test_options_that_change_after_step_do_not_reach_it(late, gate):
    runs = after_a_step(late, gate, lr=torch.tensor(0.01))
    for _, optimizer, _ in runs:
        optimizer.param_groups[0]["lr"].fill_(1.0)
        optimizer.param_groups[0]["betas"] = (0.0, 0.0)
    assert_same(runs[0][1], runs[1][1])


def head(model):
    return model.head.weight


READS = {
    "arithmetic": lambda model, _: head(model) * 1,
    "data": lambda model, _: head(model).data.clone(),
    "index": lambda model, _: head(model)[1].clone(),
    "list": lambda model, _: head(model).tolist(),
    "in a list": lambda model, _: torch.cat([head(model), head(model)]),
    "keyword": lambda model, _: torch.mul(input=head(model), other=2),
    "copied from": lambda model, _: torch.empty(head(model).shape).copy_(head(model)),
    "deepcopy": lambda model, _: copy.deepcopy(head(model)),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(head(model))),
    "file": lambda model, _: through_a_file(dict(model.named_parameters())),
    "model's state": lambda model, _: copy.deepcopy(model.state_dict()),
    "our op": lambda model, _: ops.l2norm([head(model)]).half(),
    "state": lambda model, optimizer: optimizer.state[head(model)]["exp_avg"] * 1,
    "state_of": lambda model, optimizer: optimizer.state_of(head(model)),
    "master": lambda model, optimizer: optimizer.master_weight(head(model)),
    "average": lambda model, optimizer: optimizer.ema_weight(head(model)),
    "optimizer's state": lambda _, optimizer: copy.deepcopy(optimizer.state_dict()["state"]),
    "optimizer's copy": lambda _, optimizer: snapshot(copy.deepcopy(optimizer)),
}


@pytest.mark.parametrize("read", READS)
def test_whoever_reads_straight_after_the_step_gets_the_new_value(late, gate, read):
    runs = after_a_step(late, gate, ema_decay=0.5, state_dtype="int8" if "_of" in read else None)
    assert gate.updated == 0
    assert_same(*(READS[read](model, optimizer) for model, optimizer, _ in runs))


WRITES = {
    "weight": lambda model, _: head(model).detach().mul_(2),
    "new data": lambda model, _: setattr(head(model), "data", torch.ones_like(head(model))),
    "gradient": lambda model, _: head(model).grad.mul_(2),
    "zero_grad": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "our op": lambda model, _: ops.scale_([head(model).grad], 2.0),
    "state": lambda model, optimizer: optimizer.state[head(model)]["exp_avg"].zero_(),
    "cleared state": lambda _, optimizer: optimizer.state.clear(),
    "another step": lambda _, optimizer: optimizer.step(),
    "another optimizer": lambda model, _: FusedSGD(model.parameters(), lr=0.1).step(),
    "set_master_weight": lambda m, o: o.set_master_weight(head(m), torch.ones(head(m).shape)),
    "nothing": lambda *_: None,
}


@pytest.mark.parametrize("write", WRITES)
def test_whoever_writes_straight_after_the_step_writes_after_it(late, gate, write):
    runs = after_a_step(late, gate)
    for model, optimizer, _ in runs:
        WRITES[write](model, optimizer)
        train(model, optimizer, late, steps=1)
    assert_same(runs[0][1], runs[1][1])


ALIASES = {
    "detached": lambda model, _: head(model).detach(),
    "view": lambda model, _: head(model)[1:],
    "model's state": lambda model, _: model.state_dict(),
    "optimizer's state": lambda _, optimizer: optimizer.state_dict()["state"],
    "buffer": lambda model, optimizer: optimizer.state[head(model)]["exp_avg"].data,
    "storage": lambda model, _: head(model).untyped_storage(),
}


@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_from_before_the_step_has_the_new_value(late, gate, alias):
    kept = [each for _, _, each in after_a_step(late, gate, before=ALIASES[alias])]
    assert_same(*([each.tolist() for each in kept] if alias == "storage" else kept))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_read_that_goes_around_torchs_functions_raises(device, gate):
    (model, _, _), (resident, _, _) = after_a_step(device, gate)
    with pytest.raises(RuntimeError, match=r"Pass tensor.detach\(\) instead"):
        torch.tensor(head(model))
    assert_same(torch.tensor(head(model).detach()), head(resident))


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_torch_that_cannot_make_such_a_read_raise_hides_nothing(device, gate, monkeypatch):
    monkeypatch.delattr(torch._C, "_set_storage_access_error_msg")
    (model, _, _), (resident, _, _) = after_a_step(device, gate)
    assert_same(torch.tensor(head(model)), head(resident))


def test_a_parameter_or_a_buffer_can_be_made_of_a_guarded_weight(device, gate):
    (model, _, _), (resident, _, _) = after_a_step(device, gate)
    tied, buffer = torch.nn.Parameter(head(model)), torch.nn.Buffer(model.layers[0].gain)
    assert (type(tied), type(buffer)) == (torch.nn.Parameter, torch.Tensor)
    assert tied.data_ptr() == head(model).data_ptr()
    assert_same(tied, head(resident))


def test_gradients_in_numpys_memory_may_be_overwritten_after_the_step(device, gate):
    def from_numpy(model, _):
        array = head(model).grad.cpu().numpy().copy()
        head(model).grad = torch.from_numpy(array).to(head(model).device)
        return array

    runs = after_a_step(device, gate, before=from_numpy)
    for _, _, array in runs:
        array[:] = 0
    assert_same(runs[0][1], runs[1][1])


@pytest.mark.parametrize("how", ["assign", "new layer", "shared before", "shared after"])
def test_later_aliases_and_shared_memory_follow_the_training(device, gate, how):
    model = offload_weights(Net().share_memory() if how == "shared before" else Net(), device)
    if how == "assign":
        model.load_state_dict(Net().state_dict(), assign=True)
    elif how == "new layer":
        model.head = torch.nn.Linear(model.head.in_features, model.head.out_features)
    elif how == "shared after":
        model.share_memory()
    kept, first = (None if "shared" in how else model.state_dict()), head(model).clone()
    address = head(model).data_ptr()
    train(model, FusedAdamW(model.parameters()), device)
    if kept:
        assert_same(kept["head.weight"].clone(), head(model))
    else:
        assert not guards.wait_of(head(model))  # the other process cannot wait for the step
        assert head(model).is_shared()
    assert head(model).data_ptr() == address
    assert not torch.equal(head(model), first)


def test_a_step_after_the_main_thread_has_ended():
    script = """
import atexit, threading, torch, fused_optim
model = fused_optim.offload_weights(torch.nn.Linear(1, 1), "cpu")
optimizer = fused_optim.FusedAdamW(model.parameters())

def train():
    for _ in range(2):
        model(torch.ones(1)).backward()
        optimizer.step()
    print(int(optimizer.state[model.bias]["step"]))

train()
atexit.register(train)
threading.Thread(target=lambda: (threading.main_thread().join(), train())).start()
"""
    assert python("-c", script).stdout.split() == ["2", "4", "6"]


def test_no_weak_reference_calls_python_code_in_which_a_ctrl_c_would_be_lost(device):
    model = offload_weights(Net("reentrant"), device)  # torch's other kind has such callbacks
    train(model, optimizer := FusedAdamW(model.parameters()), device)
    called = set()
    sys.setprofile(lambda frame, *_: called.add((frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        train(model, optimizer, device)
    finally:
        sys.setprofile(None)
    assert (weakref.__file__, "remove") not in called
    assert (guards.__file__, "put") in called


def test_a_guarded_tensor_is_itself_again_after_any_use(device, gate):
    (model, _, _), _ = after_a_step(device, gate)
    assert isinstance(head(model), torch.nn.Parameter)
    assert type(type(head(model))(torch.ones(1))) is torch.nn.Parameter
    assert repr(head(model)).startswith("Parameter containing")
    assert type(head(model)) is torch.nn.Parameter
    assert vars(head(model)) == {}


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_fork_waits_for_the_step(gate):
    (model, _, _), (resident, _, _) = after_a_step("cpu", gate)
    child = os.fork()
    if child == 0:
        os._exit(head(model).tolist() != head(resident).tolist())
    assert os.waitpid(child, 0)[1] == 0


def test_trust_ratios_and_statistics(late, gate):
    runs = after_a_step(late, gate, make=FusedLAMB)
    ratios = [list(optimizer.trust_ratios().values()) for _, optimizer, _ in runs]
    torch.testing.assert_close(*ratios, check_device=False)
    runs = after_a_step(late, gate, statistics=True)
    tables = [{**optimizer.statistics(), "name": 0} for _, optimizer, _ in runs]
    torch.testing.assert_close(*tables, check_device=False)


@pytest.mark.parametrize("use", ["forward", "weight", "step", "state_dict"])
def test_an_error_in_the_hidden_part_is_raised_at_the_next_use(device, gate, use):
    gate.fails_at = 2
    (model, optimizer, _), _ = after_a_step(device, gate)
    uses = {"forward": lambda: model(batch(device)), "weight": lambda: head(model).sum()}
    with pytest.raises(RuntimeError, match="failed after step") as caught:
        (uses.get(use) or getattr(optimizer, use))()
    assert isinstance(caught.value.__cause__, MemoryError)
    with pytest.raises(RuntimeError, match="not whole"):
        optimizer.step()
    gate.fails_at = None
    train(model, optimizer, device)


def test_the_norm_is_the_one_measured_on_the_device_unless_a_gradient_was_used(late, monkeypatch):
    model, resident = pair(Net(), late)
    measured, measure = [], results.total_norm
    optimizers = [FusedSGD(m.parameters(), lr=0.1, max_grad_norm=0.1) for m in (model, resident)]
    for edit in (lambda _: None, lambda grad: grad.data.mul_(50)):
        for each, optimizer in zip((model, resident), optimizers, strict=True):
            each(batch(late)).backward()
            edit(head(each).grad)
            with monkeypatch.context() as patch:
                patch.setattr(results, "total_norm", lambda *a: measured.append(a) or measure(*a))
                optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(*(each.grad_norm.cpu() for each in optimizers))
    assert len(measured) == 3


def test_other_parameters_in_the_same_optimizer(late, gate):
    models = pair(Net(), late)
    scales = [torch.nn.Parameter(torch.ones((), device=late)) for _ in models]
    for model, scale in zip(models, scales, strict=True):
        optimizer = FusedAdamW([scale, *model.parameters()], lr=0.1, max_grad_norm=0.1)
        train(lambda words, m=model, s=scale: m(words) * s, optimizer, late)
    assert_same(*scales)
    assert_alike(*models)


@pytest.mark.parametrize("scaler_class", [fused_optim.GradScaler, torch.amp.GradScaler])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_loss_scale_and_a_skipped_step(late, gate, scaler_class, unscales):
    models = pair(Net(), late)
    for model in models:
        optimizer, scaler = FusedAdamW(model.parameters()), scaler_class(late, init_scale=1024.0)
        for factor in (1.0, 1.0, NAN, 1.0):
            scaler.scale(model(batch(late)) * factor).backward()
            if late == "cuda":  # the scale then reaches the CPU late
                torch.cuda._sleep(50_000_000)
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 512
    assert_alike(*models)


def test_a_scaler_waits_for_the_copy_of_a_scale_that_is_on_a_gpu(monkeypatch):
    copy = torch.zeros(())
    scale = SimpleNamespace(is_cuda=True, device="cuda:1", to=lambda **_: copy)
    streams = {"cuda:1": SimpleNamespace(synchronize=lambda: copy.add_(4))}
    monkeypatch.setattr(torch.cuda, "current_stream", streams.get)
    for _ in range(2):
        offload_weights(Net(), "cpu")
    assert torch.amp.grad_scaler._MultiDeviceReplicator(scale).get(torch.device("cpu")) == 4


def test_a_run_resumes_with_its_schedule(late, gate):
    def start():
        model = offload_weights(Tied("non-reentrant").bfloat16(), late)
        optimizer = FusedAdamW(model.parameters(), lr=0.01, max_grad_norm=1.0, state_dtype="int8")
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def run(model, optimizer, schedule, steps):
        for step in steps:
            train(model, optimizer, late, steps=1, first=step)
            schedule.step()

    run(*(unbroken := start()), range(3))
    saved = through_a_file([each.state_dict() for each in unbroken])
    run(*(resumed := start()), range(2))
    for each, state in zip(resumed, saved, strict=True):
        each.load_state_dict(state)
    for each in (unbroken, resumed):
        run(*each, range(3, 6))
    assert_same(resumed[1], unbroken[1])


@pytest.mark.parametrize("gpu_bytes", [0, None])
def test_evaluating_the_averages(late, gate, gpu_bytes):
    losses = []
    for model in pair(Net(), late, gpu_bytes=gpu_bytes):
        optimizer = FusedAdamW(model.parameters(), lr=0.01, ema_decay=0.5)
        train(model, optimizer, late)
        with torch.no_grad():
            before = model(batch(late))
            with optimizer.ema_weights():
                averaged = model(batch(late))
            losses.append([before, averaged, model(batch(late))])
    assert_same(*losses)
    assert losses[0][0] == losses[0][2] != losses[0][1]


def test_stepping_in_backward(late):
    models = pair(Net("non-reentrant"), late, gpu_bytes=None)
    for model in models:
        optimizer = FusedAdamW(model.parameters(), lr=0.01)
        for seed in range(3):
            model(batch(late, seed + 5)).backward()
            loss = model(batch(late, seed))
            with optimizer.step_in_backward():
                loss.backward()
    assert_alike(*models)


@pytest.mark.parametrize("offload", ["gradients", "auto", "files"])
def test_the_optimizers_own_offload_changes_nothing(late, gate, tmp_path, offload):
    offload = {"gradients": True, "state_dir": tmp_path} if offload == "files" else offload
    models = pair(Net(), late)
    train(models[1], FusedAdamW(models[1].parameters()), late)
    train(models[0], FusedAdamW(models[0].parameters(), offload=offload), late)
    assert gate.updated < 2 * 7
    assert_alike(*models)


def test_muon_multiplies_on_the_device(device, monkeypatch):
    model, devices, add = offload_weights(Net(), device), [], _C.Orthogonalization.add

    def spy(call, direction, *others):
        devices.append(direction.device.type)
        add(call, direction, *others)

    monkeypatch.setattr(_C.Orthogonalization, "add", spy)
    train(model, FusedMuon(fused_optim.muon_groups(model)), device, steps=1)
    assert devices == [device] * 8
