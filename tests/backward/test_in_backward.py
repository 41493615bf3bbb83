"""optimizer.step_in_backward()."""

import contextlib
import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils.checkpoint import checkpoint

from fused_optim import CPUAdamW, FusedAdamW, GradScaler, HybridAdam, Offload
from fused_optim.compat import apex
from harness import (
    ADAFACTOR,
    ADAMW,
    ELEMENTWISE,
    LAMB,
    MODES,
    MUON,
    assert_same,
    parameters,
    params_of,
    snapshot,
)
from models import Network, batches, train, twins

pytestmark = [pytest.mark.cublas, pytest.mark.usefixtures("small_buckets")]
each_kind = pytest.mark.parametrize("kind", ELEMENTWISE, ids=str)


@each_kind
def test_the_bits_of_step_in_every_format(kind, mode, device):
    dtype, options = MODES[mode]
    models = twins(device, dtype)
    plain, early = (kind(model.parameters(), lr=1e-3, **options) for model in models)
    train(models[0], plain)
    train(models[1], early, in_backward=True)
    assert_same(early, plain)
    assert all(param.grad is None for param in models[1].parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    models = twins(device, reentrant=reentrant)
    plain, early = (ADAMW(model.parameters()) for model in models)
    train(models[0], plain)
    train(models[1], early, in_backward=True)
    assert_same(early, plain)


def test_offloaded_buckets_have_the_bits_of_fused_adam(offloading, compute, precision):
    dtype, options = MODES[precision]
    options = {"master_weights": False, **options, "weight_decay": 0.1}
    models = twins(offloading, dtype, width=256)
    plain = FusedAdamW(models[0].parameters(), **options)
    train(models[0], plain)
    half = plain.memory_report()["bytes"] // 2
    early = HybridAdam(
        models[1].parameters(), offload_compute=compute, gpu_state_bytes=half, **options
    )
    train(models[1], early, in_backward=True)
    assert_same(early, plain)
    devices = {"cpu", str(models[1].unused.device)}
    assert early.memory_report()["by_device"].keys() == devices


@pytest.mark.cuda
@pytest.mark.parametrize("offload", [None, Offload(compute="cpu"), Offload(compute="gpu")], ids=str)
@pytest.mark.parametrize("make", [FusedAdamW, MUON])
def test_a_slow_backward_on_a_side_stream(make, offload):
    models = twins("cuda", width=256)
    plain, early = make(models[0].parameters()), make(models[1].parameters(), offload=offload)
    for param in models[1].parameters():
        param.register_hook(lambda grad: (torch.cuda._sleep(10_000_000), grad * 1)[1])
    train(models[0], plain, in_backward=True)  # so that Muon multiplies the same sets together
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        train(models[1], early, in_backward=True)
        assert_same(early, plain)


def test_gradients_go_as_backward_proceeds(device):
    model = Network(depth=12).to(device)
    optimizer, alive, counts = ADAMW(model.parameters()), weakref.WeakSet(), []

    def count(param):
        counts.append(len(alive))
        alive.add(param.grad.untyped_storage())

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(count)
    train(model, optimizer, steps=1, in_backward=True)
    assert len(counts) == 25
    assert max(counts) <= 2
    assert not alive


def test_earlier_micro_batches_and_a_trailing_step(device):
    models = twins(device)
    plain, early = (ADAMW(model.parameters()) for model in models)
    first, second = batches(2)
    for model in models:
        (model(first) + model.unused.sum()).backward()
    models[0](second).backward()
    plain.step()
    with early.step_in_backward():
        models[1](second).backward()
    assert_same(early, plain)
    early.step()
    assert_same(early, plain)


def test_it_is_one_step_for_hooks_and_schedulers():
    models, calls = twins(), []
    plain, early = (ADAMW(model.parameters()) for model in models)
    early.register_step_pre_hook(lambda optimizer, *_: calls.append(len(optimizer.state)))
    early.register_step_post_hook(lambda optimizer, *_: calls.append(len(optimizer.state)))
    for model, optimizer in zip(models, (plain, early), strict=True):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(2):
            train(model, optimizer, steps=1, in_backward=optimizer is early)
            scheduler.step()
    assert calls == [0, 9, 9, 9]
    assert_same(early, plain)


def test_a_second_gradient_raises_and_the_first_step_stands(device):
    models = twins(device)
    plain, early = (ADAMW(model.parameters()) for model in models)
    train(models[0], plain, steps=1)

    def twice():
        with early.step_in_backward():
            for _ in range(2):
                models[1](batches(1)[0]).backward()

    with pytest.raises(RuntimeError, match=r"parameter \d+ of group 0 got a second gradient"):
        twice()
    assert_same(early, plain)


def assert_refused(model, optimizer, message, scale=lambda loss: loss):
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=message), optimizer.step_in_backward():
        scale(model(batches(1)[0])).backward()
    assert_same(optimizer, before)


@pytest.mark.parametrize("option", ["max_grad_norm", "skip_nonfinite", "fuse_grad_scaler"])
def test_options_that_need_all_gradients_are_refused(option):
    model = Network()
    assert_refused(model, ADAMW(model.parameters(), **{option: True}), option)


@pytest.mark.cublas
@pytest.mark.parametrize("offload", [None, "state"])
@pytest.mark.parametrize("make", [LAMB, MUON, ADAFACTOR], ids=str)
def test_rules_that_need_whole_tensors(make, offload, offloading, small_buckets):
    models, options = twins(offloading, torch.bfloat16), {"max_grad_norm": None, "ema_decay": 0.9}
    plain = make(models[0].parameters(), master_weights=True, **options)
    early = make(models[1].parameters(), master_weights=True, offload=offload, **options)
    train(models[0], plain)
    train(models[1], early, in_backward=True)
    assert_same(early, plain)
    if make is LAMB:
        ratios = [each.trust_ratios() for each in (early, plain)]
        assert_same(
            *([r[p] for p in params_of(o)[1:]] for r, o in zip(ratios, (early, plain), strict=True))
        )


def test_lambs_default_clipping_is_refused():
    model = Network()
    assert_refused(model, LAMB(model.parameters()), "max_grad_norm")


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, GradScaler])
def test_a_scaled_loss_is_refused(scaler_class):
    model, scaler = Network(), scaler_class("cpu")
    assert_refused(model, ADAMW(model.parameters()), "GradScaler", lambda loss: scaler.scale(loss))
    optimizer = ADAMW(model.parameters(), fuse_grad_scaler=False)
    train(model, optimizer, steps=1, in_backward=True)
    assert optimizer.state


def test_ddp_is_refused_but_not_for_other_parameters(one_rank):
    inner, other = twins()
    model = torch.nn.parallel.DistributedDataParallel(inner)
    assert_refused(model, ADAMW(model.parameters()), "DDP")
    train(other, optimizer := ADAMW(other.parameters()), in_backward=True)
    assert optimizer.state


def test_no_other_step_inside_the_block():
    optimizer = ADAMW(Network().parameters())
    with optimizer.step_in_backward():
        with pytest.raises(RuntimeError, match="takes the step itself"):
            optimizer.step()
        with pytest.raises(RuntimeError, match="takes the step itself"):
            optimizer.step_in_backward().__enter__()


@contextlib.contextmanager
def failing_at(param, error):
    def fail(_):
        raise error

    with param.register_hook(fail):
        yield


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("cls", [FusedAdamW, CPUAdamW])
def test_half_a_step_does_not_pass_for_a_whole_one(device, cls, error):
    model = Network().to(device)
    optimizer = cls(model.parameters())
    with failing_at(model.layers[1][0].bias, error), pytest.raises(error):
        train(model, optimizer, in_backward=True)
    assert [int(entry["step"]) for entry in optimizer.state.values()] == [1] * 4
    with pytest.warns(UserWarning, match="not whole"):
        optimizer.state_dict()
    with pytest.raises(RuntimeError, match=f"{error.__name__} stopped the last step after 4 of 10"):
        optimizer.step()
    train(model, optimizer, in_backward=True)
    assert optimizer.state[model.embedding.weight]["step"] == 3


def test_an_error_before_any_update_leaves_no_trace():
    models = twins()
    plain, early = (ADAMW(model.parameters()) for model in models)
    with pytest.raises(ZeroDivisionError), early.step_in_backward():
        raise ZeroDivisionError
    train(models[0], plain)
    train(models[1], early)
    assert_same(early, plain)


def test_the_block_keeps_nothing_alive():
    model = Network()
    train(model, optimizer := ADAMW(model.parameters()), in_backward=True)
    gone = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert gone() is None


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("cls", [FusedAdamW, apex.FusedAdam])
@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, GradScaler, ShardedGradScaler])
def test_a_scaler_is_found_wherever_it_is_and_whenever_it_comes(cls, scaler_class, device):
    model = Network(reentrant=True).to(device)
    train(model, optimizer := cls(model.parameters()), steps=1, in_backward=True)
    scaler = scaler_class(device)
    assert_refused(model, optimizer, "GradScaler", lambda loss: sum(scaler.scale([loss])) / 4)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, GradScaler])
def test_a_loss_that_was_scaled_before_the_block_ends_in_an_error(scaler_class, unscale, device):
    model, scaler = Network().to(device), scaler_class(device)
    optimizer, loss = ADAMW(model.parameters()), scaler.scale(model(batches(1)[0]))
    with optimizer.step_in_backward():
        loss.backward()
    if unscale:
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="has used the scaled gradients already"):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="not whole"):
        optimizer.step()


def test_a_scaler_of_other_losses_is_no_obstacle():
    models, scaler, other = twins(), GradScaler("cpu"), torch.ones(2, requires_grad=True)
    plain, early = (ADAMW(model.parameters()) for model in models)
    train(models[0], plain, steps=1)
    with early.step_in_backward():
        scaler.scale(other.sum()).backward()
        GradScaler("cpu", enabled=False).scale(models[1](batches(1)[0])).backward()
    assert_same(early, plain)


def test_a_scaler_inside_compiled_code_is_found_too():
    model, scaler = Network(), torch.amp.GradScaler("cpu")
    scale = torch.compile(lambda loss: 2 * scaler.scale(loss / 2), backend="aot_eager")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch.compile's own, about inputs that are not leaves
        assert_refused(model, ADAMW(model.parameters()), "GradScaler", scale)


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}])
def test_ddp_is_found_after_earlier_blocks(options, one_rank):
    train(inner := Network(), optimizer := ADAMW(inner.parameters()), in_backward=True)
    assert_refused(torch.nn.parallel.DistributedDataParallel(inner, **options), optimizer, "DDP")


def test_a_ddp_with_a_static_graph_raises_by_the_end_of_its_first_backward_pass(one_rank):
    model = torch.nn.parallel.DistributedDataParallel(Network(), static_graph=True)
    optimizer = ADAMW(model.parameters())
    with pytest.raises(RuntimeError, match="DDP"), optimizer.step_in_backward():
        model(batches(1)[0]).backward()
    with pytest.raises(RuntimeError, match="not whole"):
        optimizer.step()


@pytest.mark.parametrize("as_view", [False, True])
def test_a_ddp_that_nobody_saw_being_made_is_found_by_its_hooks(as_view, one_rank, device):
    inner = Network().to(device)
    made = torch.nn.parallel.DistributedDataParallel(inner, gradient_as_bucket_view=as_view)
    model = copy.deepcopy(made)
    assert_refused(model, ADAMW(model.parameters()), "DDP")


def test_fsdp1_with_its_original_parameters_is_refused(one_rank):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about having one rank
        model = FullyShardedDataParallel(
            Network(), use_orig_params=True, device_id=torch.device("cpu")
        )
    assert_refused(model, ADAMW(model.parameters()), "FullyShardedDataParallel")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "read", [torch.Tensor.detach, lambda w: w.data, torch.no_grad()(torch.neg)]
)
def test_recomputing_with_an_updated_weight_raises(reentrant, read, device):
    first, late = parameters(device, shapes=[(30, 30)] * 2)
    optimizer, batch = ADAMW([first, late]), batches(1, 30, device)[0].requires_grad_()
    hidden = checkpoint(lambda x: (x @ first @ read(late)).tanh(), batch, use_reentrant=reentrant)
    start = first.detach().clone()
    with pytest.raises(RuntimeError, match="already updated"), optimizer.step_in_backward():
        (hidden @ late).sum().backward()
    assert_same(first.detach(), start)
    assert type(late) is torch.nn.Parameter
    with pytest.raises(RuntimeError, match="not whole"):
        optimizer.step()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_hooks_may_look_at_updated_weights(reentrant):
    model, norms = Network(reentrant=reentrant), []
    last = model.layers[-1][0].weight
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda _: norms.append(last.detach().norm()))
    train(model, ADAMW(model.parameters()), steps=1, in_backward=True)
    assert norms[0] != norms[-1]
    assert type(last) is torch.nn.Parameter


@pytest.mark.parametrize("is_caught_inside", [False, True])
def test_a_failure_between_two_reentrant_checkpoints_is_flagged(is_caught_inside, device):
    first, second = (torch.nn.Linear(8, 8, device=device) for _ in range(2))
    optimizer = ADAMW([*first.parameters(), *second.parameters()])
    hidden = checkpoint(first, batches(1, 8, device)[0].requires_grad_(), use_reentrant=True) * 2
    loss = checkpoint(second, hidden, use_reentrant=True).sum()
    inside = contextlib.suppress(KeyError) if is_caught_inside else contextlib.nullcontext()
    raised = pytest.raises(RuntimeError if is_caught_inside else KeyError)
    with raised, failing_at(hidden, KeyError), optimizer.step_in_backward(), inside:
        loss.backward()
    with pytest.raises(RuntimeError, match="stopped the last step after 2 of 4"):
        optimizer.step()


def test_two_blocks_may_nest_but_not_on_the_same_parameters():
    models = twins()
    train(models[0], plain := ADAMW(models[0].parameters()), steps=1)
    params = list(models[1].parameters())
    first, second, overlapping = ADAMW(params[:4]), ADAMW(params[4:]), ADAMW(params[3:])
    with first.step_in_backward():
        with pytest.raises(RuntimeError, match="another optimizer's block"):
            overlapping.step_in_backward().__enter__()
        with second.step_in_backward():
            models[1](batches(1)[0]).backward()
    assert_same(params, params_of(plain))


def test_a_group_added_inside_the_block_is_stepped(mode):
    dtype, options = MODES[mode]
    models = twins("cpu", dtype)
    train(models[0], plain := ADAMW(models[0].parameters(), **options), steps=1)
    params = list(models[1].parameters())
    with (early := ADAMW(params[:4], **options)).step_in_backward():
        early.add_param_group({"params": params[4:]})
        with pytest.raises(RuntimeError, match="inside step_in_backward"):
            early.load_state_dict(early.state_dict())
        models[1](batches(1)[0]).backward()
    assert_same(early, plain)


def test_parameters_that_share_memory_are_refused_though_their_buckets_differ():
    whole = torch.zeros(4, 5)
    optimizer = ADAMW([whole[:, :3].requires_grad_(), whole[:, 2:].requires_grad_()])
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step_in_backward().__enter__()
