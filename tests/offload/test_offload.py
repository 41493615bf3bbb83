"""CPUAdam and HybridAdam, over the link to a GPU and over its stand-in in host memory."""

import contextlib
import copy
import gc
import threading
from unittest import mock

import pytest
import torch

from fused_optim import (
    CPUAdam,
    CPUAdamW,
    FusedAdamW,
    GradScaler,
    HybridAdam,
    ops,
)
from fused_optim._runtime import host_memory
from fused_optim._runtime.meminfo import resident_bytes
from fused_optim._state import staging
from fused_optim._tensors import layouts
from harness import (
    ADAMW,
    AMSGRAD,
    INF,
    MODES,
    assert_same,
    clones,
    give_grads,
    parameters,
    params_of,
    python,
    random,
    set_grad,
    snapshot,
    step_together,
    through_a_file,
)
from models import batches, train, twins

SHAPES = [(0,), (300, 411), (), (5, 7), (0, 3), (4097,), *[(33,)] * 40, (8192,), (0,)]
DELAY = 200_000_000


def pair(device, compute, dtype=torch.bfloat16, shapes=SHAPES, **options):
    """A resident optimizer, and an offloaded one on copies of its parameters."""
    params = parameters(device, dtype, shapes)
    master = not options.get("stochastic_rounding")
    return (
        FusedAdamW(params, **{"master_weights": master, **options}),
        CPUAdamW(clones(params), offload_compute=compute, **options),
    )


def devices_of_state(optimizer):
    return optimizer.memory_report()["by_device"].keys()


@pytest.mark.parametrize("kind", [ADAMW, AMSGRAD], ids=str)
def test_the_bits_of_fused_adam_in_every_format(offloading, compute, precision, kind):
    dtype, options = MODES[precision]
    resident, offloaded = pair(offloading, compute, dtype, **kind.options, **options)
    step_together(resident, offloaded, steps=3)
    assert_same(offloaded, resident)
    assert devices_of_state(offloaded) == {"cpu"}
    assert_same([p.grad for p in params_of(offloaded)], [p.grad for p in params_of(resident)])


@pytest.mark.parametrize("compute", ["auto", "cpu", "gpu"])
@pytest.mark.parametrize("mode", ["master", "master-int8", "master-int4"])
@pytest.mark.slow
def test_full_sized_chunks(offloading, compute, mode):
    resident, offloaded = pair(offloading, compute, shapes=[(1,)], **MODES[mode][1])
    weights = torch.randn(30_000_001, device=offloading, dtype=torch.bfloat16)
    for optimizer in (resident, offloaded):
        optimizer.add_param_group({"params": [param := weights.clone()]})
        param.grad = weights.flip(0)
        optimizer.step()
        optimizer.step()
    assert_same(offloaded, resident)


@pytest.mark.cuda
def test_a_gibibyte_of_state_takes_only_its_rings_of_the_gpu(after_the_self_check):
    params = clones([torch.ones(9 << 20, dtype=torch.bfloat16)] * 12, "cuda")
    grads = [torch.ones_like(param) for param in params]  # held, or freeing them would hide memory
    most = {("cpu", False): 0, ("cpu", True): 0, ("gpu", False): 64, ("gpu", True): 320}
    for (compute, in_backward), mebibytes in most.items():
        optimizer = CPUAdamW(params, offload_compute=compute)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for _ in range(2):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                sum(param.sum() for param in params).backward()
            optimizer.step()
        assert optimizer.memory_report()["by_device"]["cpu"] > 1 << 30
        assert torch.cuda.max_memory_allocated() - before < (mebibytes + 1) << 20
        assert torch.cuda.memory_allocated() - before < 1 << 20


def test_any_dtype_layout_and_device_in_one_optimizer(offloading, compute):
    def make():
        torch.manual_seed(0)
        dtypes = (torch.float16, torch.float64, torch.complex64, torch.bfloat16, torch.float32)
        return [
            *(random((9000,), offloading, dtype) for dtype in dtypes),
            random((70, 90)),
            random((8, 9, 10, 11), offloading).to(memory_format=torch.channels_last),
            random((200, 200), offloading)[::2, 1::3],
            random((20001,), offloading, torch.bfloat16)[1:],
        ]

    resident = FusedAdamW(make(), master_weights=True)
    offloaded = CPUAdamW(make(), offload_compute=compute)
    step_together(resident, offloaded, steps=2)
    for optimizer in (resident, offloaded):
        set_grad(params_of(optimizer)[3], torch.linspace(-1, 1, 9000, device=offloading))
        params_of(optimizer)[0].grad = None
        optimizer.step()
    assert_same(offloaded, resident)


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, GradScaler])
@pytest.mark.cublas
def test_scaling_clipping_accumulating_and_scheduling(offloading, compute, scaler_class):
    def run(model, optimizer):
        scaler = scaler_class(offloading, init_scale=16.0)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=9)
        seen = []
        for step in range(4):
            for batch in batches(2):
                scaler.scale(model(batch) * (INF if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            seen.append([optimizer.grad_norm, optimizer.step_skipped])
        assert [bool(skipped) for _, skipped in seen] == [False, False, True, False]
        return seen

    models = twins(offloading, torch.float16)
    resident = FusedAdamW(models[0].parameters(), master_weights=True, max_grad_norm=0.1)
    offloaded = CPUAdamW(models[1].parameters(), offload_compute=compute, max_grad_norm=0.1)
    assert_same(run(models[1], offloaded), run(models[0], resident))
    assert_same(offloaded, resident)


@pytest.mark.cuda
def test_a_learning_rate_on_the_gpu(compute):
    resident, offloaded = pair("cuda", compute, lr=(lr := torch.tensor(0.1, device="cuda")))
    for _ in range(2):
        step_together(resident, offloaded)
        lr.mul_(0.5)
    assert_same(offloaded, resident)


@pytest.mark.cuda
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_copies_wait_for_a_delayed_stream(compute, on_side_stream):
    resident, offloaded = pair("cuda", compute)
    step_together(resident, offloaded)
    give_grads(params_of(resident))
    resident.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        before = [param.detach().clone() for param in params_of(offloaded)]
        torch.cuda._sleep(DELAY)
        late_reads = [param.detach().clone() for param in params_of(offloaded)]
        for param, model in zip(params_of(offloaded), params_of(resident), strict=True):
            param.grad.copy_(model.grad)
        offloaded.step()
        state = copy.deepcopy([offloaded.state[param] for param in params_of(offloaded)])
        assert_same(late_reads, before)
        assert_same(offloaded, resident)
    assert_same(state, snapshot(resident)["state"])


@pytest.mark.cuda
def test_slots_are_not_reused_while_copies_are_held_up(compute):
    """Large copies on other streams keep one copy engine or the other busy."""
    resident, offloaded = pair("cuda", compute)
    host, gpu = torch.zeros(1 << 26).pin_memory(), torch.zeros(1 << 26, device="cuda")
    step_together(resident, offloaded)
    for target, source in ((host, gpu), (gpu, host)):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(10):
                target.copy_(source, non_blocking=True)
        offloaded.step()
        resident.step()
        assert_same(offloaded, resident)


@pytest.mark.usefixtures("late_copies")
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("device", ["cpu"])
def test_late_copies_change_no_bit(offloading, compute, in_backward, small_buckets):
    models = twins(offloading, torch.bfloat16)
    resident = FusedAdamW(models[0].parameters(), master_weights=True)
    offloaded = CPUAdamW(models[1].parameters(), offload_compute=compute)
    train(models[0], resident)
    train(models[1], offloaded, in_backward=in_backward)
    assert_same(offloaded, resident)
    assert (offloaded.memory_report()["staging_bytes"] > 0) == (compute == "cpu")


@pytest.mark.cublas
def test_real_forward_and_backward_passes(offloading, compute):
    models = twins(offloading, torch.bfloat16, width=256)
    resident = FusedAdamW(models[0].parameters(), master_weights=True)
    offloaded = CPUAdamW(models[1].parameters(), offload_compute=compute)
    train(models[0], resident, steps=10)
    train(models[1], offloaded, steps=10)
    assert_same(offloaded, resident)


def test_weights_overwritten_from_outside(offloading, compute):
    resident, offloaded = pair(offloading, compute)
    step_together(resident, offloaded)
    for optimizer in (resident, offloaded):
        params_of(optimizer)[1].data.mul_(3)
        params_of(optimizer)[5].data.zero_()
        params_of(optimizer)[-2].data = params_of(optimizer)[-2].data.neg()
    step_together(resident, offloaded)
    assert_same(offloaded, resident)


@pytest.mark.cuda
@pytest.mark.parametrize("moves", [["cuda"], ["cuda", "cpu"]])
def test_state_that_a_trainer_moved_goes_back(compute, moves):
    resident, offloaded = pair("cuda", compute, state_dtype="int8")
    step_together(resident, offloaded)
    report = offloaded.memory_report()
    for device in moves:
        for entry in offloaded.state.values():
            entry.update({key: value.to(device) for key, value in entry.items()})
    step_together(resident, offloaded)
    assert offloaded.memory_report() == report
    assert_same(offloaded, resident)


@pytest.mark.cuda
def test_a_model_that_moves_to_the_gpu_and_back(compute):
    models = twins()
    resident = FusedAdamW(models[0].parameters())
    offloaded = CPUAdamW(models[1].parameters(), offload_compute=compute)
    for device in ("cpu", "cuda", "cpu"):
        for model in models:
            model.to(device)
        step_together(resident, offloaded)
        assert devices_of_state(offloaded) == {"cpu"}
    assert_same(offloaded, resident)


@pytest.mark.cuda
def test_checkpoints_move_between_the_classes_without_the_gpu(compute, precision):
    dtype, options = MODES[precision]
    resident, offloaded = pair("cuda", compute, dtype, **options)
    options = {"master_weights": not options.get("stochastic_rounding"), **options}
    step_together(resident, offloaded)
    loaded = CPUAdamW(clones(params_of(resident)), offload_compute=compute, **options)
    saved = through_a_file(resident.state_dict(), "cpu")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loaded.load_state_dict(saved)
    exported = loaded.torch_state_dict()
    assert torch.cuda.max_memory_allocated() == before
    assert_same(exported["state"], resident.torch_state_dict()["state"])

    hybrid = HybridAdam(clones(params_of(resident)), gpu_state_bytes=50_000, **options)
    hybrid.load_state_dict(through_a_file(offloaded.state_dict()))
    back = FusedAdamW(clones(params_of(resident)), **options)
    back.load_state_dict(through_a_file(hybrid.state_dict()))
    others = [loaded, hybrid, back, copy.deepcopy(offloaded)]
    step_together(resident, *others)
    for optimizer in others:
        assert_same(optimizer, resident)
        masters = [each.master_weight(params_of(each)[1]) for each in (optimizer, resident)]
        assert_same(*masters)


@pytest.mark.cuda
@pytest.mark.parametrize(("budget", "staying"), [(0, 0), (100_003, 0), (200_008, 2), (None, 4)])
def test_hybrid_keeps_to_its_budget(compute, budget, staying):
    params = [*parameters("cuda", torch.bfloat16, [(10_000,)] * 4), *parameters()]
    resident = FusedAdamW(params, master_weights=True, max_grad_norm=INF)
    hybrid = HybridAdam(
        clones(params), weight_decay=0.01, offload_compute=compute, gpu_state_bytes=budget
    )
    for _ in range(2):
        step_together(resident, hybrid, steps=2)
        assert hybrid.memory_report()["by_device"].get("cuda:0", 0) == staying * 100_004
        for index, entry in enumerate(hybrid.state.values()):
            assert entry["exp_avg"].is_cuda == (index < staying)
            entry.update({key: value.cpu() for key, value in entry.items()})
    assert_same(hybrid, resident)


def test_hybrid_clips_by_the_norm_of_both_parts(offloading, compute):
    params = parameters(offloading, shapes=[(10_000,)] * 3)
    resident = FusedAdamW(params, max_grad_norm=1.0, weight_decay=0)
    hybrid = HybridAdam(
        clones(params), max_grad_norm=1.0, offload_compute=compute, gpu_state_bytes=90_000
    )
    step_together(resident, hybrid, steps=2)
    assert_same(hybrid.grad_norm, ops.l2norm([param.grad for param in params]))
    assert_same(hybrid, resident)


def test_aliases_are_refused_across_the_budget(offloading, compute):
    weights = random(10_000, offloading)
    optimizer = HybridAdam([weights, weights[:]], offload_compute=compute, gpu_state_bytes=90_000)
    with pytest.raises(ValueError, match="share memory"):
        step_together(optimizer)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("steps", [0, 1])
def test_graph_capture_is_refused(compute, steps):
    resident, offloaded = pair("cuda", compute)
    step_together(resident, offloaded, steps=steps)
    give_grads(params_of(offloaded))
    refused = pytest.raises(RuntimeError, match=r"CUDA graph cannot capture .* on the host")
    with refused, torch.cuda.graph(torch.cuda.CUDAGraph()):
        offloaded.step()
    step_together(resident, offloaded)
    assert_same(offloaded, resident)


@pytest.mark.cublas
def test_hundreds_of_optimizers_in_hooks_share_their_staging(offloading, compute):
    models = twins(offloading, torch.bfloat16, depth=100)
    resident = FusedAdamW(models[0].parameters(), master_weights=True, lr=1e-5)
    each = {p: CPUAdamW([p], offload_compute=compute, lr=1e-5) for p in models[1].parameters()}
    for param in each:
        param.register_post_accumulate_grad_hook(lambda p: (each[p].step(), each[p].zero_grad())[0])
    train(models[0], resident, steps=2)
    for batch in batches(2):
        models[1](batch).backward()
    assert_same(list(models[1].parameters()), params_of(resident))
    assert len(staging._host_rings.values()) == (compute == "cpu")
    sizes = {optimizer.memory_report()["staging_bytes"] for optimizer in each.values()}
    assert sizes == {0, *(ring.nbytes for ring in staging._host_rings.values())}


def test_two_threads_take_turns(offloading, compute):
    pairs = [pair(offloading, compute) for _ in range(2)]
    for resident, offloaded in pairs:
        step_together(resident, offloaded)
        for _ in range(20):
            resident.step()
    threads = [
        threading.Thread(target=lambda o=offloaded: [o.step() for _ in range(20)])
        for _, offloaded in pairs
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for resident, offloaded in pairs:
        assert_same(offloaded, resident)


def test_ctrl_c_waits_until_the_step_is_whole(offloading, compute, ctrl_c, before_each_ring):
    resident, offloaded = pair(offloading, compute)
    step_together(resident)
    for param, model in zip(params_of(offloaded), params_of(resident), strict=True):
        param.grad = model.grad
    before_each_ring(ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        offloaded.step()
    assert_same(offloaded, resident)


def test_running_out_of_memory_changes_nothing(offloading, compute, before_each_ring):
    params = parameters(offloading, shapes=[(10_000,)] * 3)
    optimizer = HybridAdam(params, offload_compute=compute, gpu_state_bytes=90_000)
    step_together(optimizer)
    before = snapshot(optimizer)
    before_each_ring(mock.Mock(side_effect=[torch.OutOfMemoryError, None]))
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert_same(optimizer, before)
    optimizer.step()


@pytest.mark.cuda
def test_auto_goes_by_the_state_and_the_cores():
    def memory(**options):
        optimizer = CPUAdam(parameters("cuda", torch.bfloat16, [(8192,)]), **options)
        step_together(optimizer)
        return host_memory.kind_of(optimizer.state[params_of(optimizer)[0]]["master_low16v1"])

    assert memory(num_threads=64) == "pageable"
    assert memory(num_threads=2) == memory(num_threads=16, state_dtype="int8") == "pinned"


@pytest.mark.cuda
def test_pinned_memory_is_exact_and_goes_with_the_optimizer():
    weights = torch.ones(2**24 + 1024, device="cuda")
    weights.grad = weights.clone()
    for round in range(4):
        gc.collect()
        before = resident_bytes()
        optimizer = CPUAdam([weights], offload_compute="gpu")
        optimizer.step()
        assert optimizer.memory_report()["by_memory"] == {
            "pinned": 2 * weights.nbytes,
            "pageable": 4,
        }
        assert optimizer.state[weights]["exp_avg"].is_pinned()
        grown = resident_bytes() - before
        del optimizer
        assert round == 0 or grown < 2.1 * weights.nbytes
        assert round == 0 or resident_bytes() - before < 0.1 * weights.nbytes


@pytest.mark.cuda
def test_refused_pinning_warns_once_and_changes_no_bit(compute, monkeypatch):
    def refuse(*_):
        raise RuntimeError("could not pin")

    monkeypatch.setattr(host_memory._Block, "pin", refuse)
    monkeypatch.setattr(host_memory, "_has_warned", False)
    resident, offloaded = pair("cuda", compute)
    with pytest.warns(UserWarning, match="pageable") as caught:
        step_together(resident, offloaded, steps=3)
    assert len(caught) == 1
    assert offloaded.memory_report()["by_memory"].keys() == {"pageable"}
    assert_same(offloaded, resident)


def test_state_in_files(offloading, compute, tmp_path):
    params = parameters(offloading, torch.bfloat16, SHAPES)
    resident = FusedAdamW(params, master_weights=True)
    offloaded = CPUAdamW(clones(params), offload_compute=compute, state_dir=tmp_path)
    step_together(resident, offloaded, steps=3)
    assert offloaded.memory_report()["by_memory"]["file"] == 10 * sum(p.numel() for p in params)
    assert_same(offloaded, resident)


@pytest.mark.cuda
def test_forking_and_exiting_with_pinned_state():
    script = """
import torch, fused_optim
weights = torch.ones(1 << 20, device="cuda", requires_grad=True)
optimizers = [fused_optim.CPUAdam([weights], offload_compute=where) for where in ("cpu", "gpu")]
for _ in range(2):
    for batch in torch.utils.data.DataLoader([1.0], num_workers=1, multiprocessing_context="fork"):
        for optimizer in optimizers:
            with optimizer.step_in_backward():
                weights.sum().backward()
print(round(float(weights.detach().mean()), 4))
"""
    assert python("-c", script).stdout.split() == ["0.996"]


@pytest.mark.cuda
def test_any_other_accelerator_is_served_through_torchs_copies(precision, monkeypatch):
    dtype, options = MODES[precision]
    resident, offloaded = pair("cuda", "auto", dtype, **options)
    steps = []
    for _ in range(2):
        step_together(resident)
        steps.append([param.grad for param in params_of(resident)])
    master = resident.master_weight(params_of(resident)[1])

    monkeypatch.setattr(layouts, "NATIVE_DEVICES", ("cpu",))
    for grads in steps:
        for param, grad in zip(params_of(offloaded), grads, strict=True):
            param.grad = grad
        offloaded.step()
        for entry in offloaded.state.values():
            entry.update({key: value.cuda() for key, value in entry.items()})
    offloaded.load_state_dict(offloaded.state_dict())
    assert_same(offloaded, resident)
    assert torch.equal(offloaded.master_weight(params_of(offloaded)[1]), master)
    assert offloaded.memory_report()["by_memory"].keys() == {"pageable"}
    assert offloaded.memory_report()["staging_bytes"] == 0
    with pytest.raises(ValueError, match="Only CPUAdam"):
        step_together(FusedAdamW(parameters("cuda")))


def test_a_budget_does_not_stop_parameters_from_being_swapped(offloading, compute):
    params = parameters(offloading, shapes=[(10_000,)] * 2)
    resident = FusedAdamW(clones(params), weight_decay=0)
    hybrid = HybridAdam(params, offload_compute=compute, gpu_state_bytes=90_000)
    for device in ("cpu", offloading):
        step_together(resident, hybrid)
        hybrid.zero_grad()
        for param, swapped in zip(params, clones(params, device), strict=True):
            torch.utils.swap_tensors(param, swapped)
    step_together(resident, hybrid)
    assert_same(hybrid, resident)
