"""With offload="gradients", the usual loop gives the weights that it gives without."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import late_queues
from fused_optim import _C, FusedAdamW, GradScaler, Offload
from fused_optim._runtime import links, meminfo
from fused_optim._step.resolver import Resolver
from fused_optim._tensors.host_gradient import HostGradient
from fused_optim._tensors.host_sum import HostSum
from harness import (
    ADAMW,
    INF,
    MODES,
    MOMENTUM,
    SGD,
    assert_same,
    clones,
    every_optimizer,
    parameters,
    params_of,
    python,
    snapshot,
    through_a_file,
)
from models import assert_same_as_resident, backward, batches, iterate, twins

pytestmark = pytest.mark.cublas


def on_host(compute="auto", **fields):
    return Offload(gradients=True, compute=compute, **fields)


def weighted_sum(params, seed):
    """Its gradients are random, and the same on every call with that seed."""
    generator = torch.Generator().manual_seed(seed)
    terms = (p * torch.randn(p.shape, generator=generator, dtype=p.dtype).to(p) for p in params)
    return sum(term.sum().real.float() for term in terms)


def accumulate_and_step(*optimizers, steps=2):
    for step in range(steps):
        for optimizer in optimizers:
            for micro_batch in range(3):
                weighted_sum(params_of(optimizer), 3 * step + micro_batch).backward()
            optimizer.step()
            optimizer.zero_grad()


@every_optimizer
@pytest.mark.parametrize(
    "name", ["master", "stochastic-int8", "int8", "fp16-master-int8", "master-int4"]
)
def test_the_same_bits_on_both_routes(make, name, sending, compute):
    dtype, options = MODES[name]
    params = parameters(sending, dtype, [(130, 67), (0, 3), (5, 7), (), (9000,)])
    offloaded = make(clones(params), offload=on_host(compute), **options)
    accumulate_and_step(resident := make(params, **options), offloaded)
    assert_same(offloaded, resident)
    assert offloaded.memory_report()["by_key"]["grad"] == sum(p.nbytes for p in params)


@every_optimizer
@pytest.mark.parametrize("gradients", [False, True], ids=["state", "gradients"])
def test_the_standard_recipe(make, sending, compute, gradients):
    """bfloat16, clipping, accumulation, a scheduler, a skipped step, and a checkpoint midway."""

    def run(model, **offload):
        def start():
            optimizer = make(model.parameters(), master_weights=True, max_grad_norm=1.0, **offload)
            return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        (optimizer, scheduler), scaler, norms = start(), GradScaler(sending, init_scale=4.0), []
        for step in range(4):
            for index, batch in enumerate(batches(2)):
                scaler.scale(model(batch) * (INF if (step, index) == (2, 0) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            norms.append(optimizer.grad_norm)
            assert bool(optimizer.step_skipped) == (step == 2)
            if offload and step == 1:
                saved = through_a_file([optimizer.state_dict(), scheduler.state_dict()])
                optimizer, scheduler = start()
                optimizer.load_state_dict(saved[0])
                scheduler.load_state_dict(saved[1])
        return snapshot(optimizer), norms, scaler.get_scale()

    models = twins(sending, torch.bfloat16)
    assert_same(run(models[0], offload=Offload(gradients, compute)), run(models[1]))


def test_gradients_leave_during_backward_and_make_no_further_trip(sending, compute):
    model, _ = twins(sending)
    optimizer = ADAMW(model.parameters(), offload=on_host(compute), max_grad_norm=1.0)
    iterate(model, optimizer)
    seen = []
    model.embedding.weight.register_hook(lambda _: seen.append(model.layers[0][0].weight.grad))
    with (
        mock.patch.object(HostSum, "fetch", side_effect=AssertionError),
        mock.patch.object(Resolver, "__call__", side_effect=AssertionError),
        mock.patch.object(_C.Step, "norm", side_effect=AssertionError),
    ):
        iterate(model, optimizer, steps=1)
    assert set(map(type, seen)) == {HostGradient}


@pytest.mark.parametrize("late", [["inward"], ["kernels"], ["outward"], []], ids=str)
def test_each_queue_waits_for_the_others(offloading, monkeypatch, late):
    monkeypatch.setattr(links, "CHUNK_BYTES", 1 << 13)
    late_queues.delay(monkeypatch, *late)
    assert_same_as_resident(offloading, iterate, max_grad_norm=0.5)


def test_backward_waits_when_the_link_falls_behind(sending, monkeypatch):
    monkeypatch.setattr(links, "BYTES_IN_FLIGHT", 1 << 17)
    monkeypatch.setattr(links, "CHUNK_BYTES", 1 << 16)
    params = parameters(sending, shapes=[(1 << 14,)] * 20)
    optimizer, on_the_way = SGD(params, offload="gradients"), []
    send = links.Link.send

    def count_and_send(link, *arguments):
        arrival = send(link, *arguments)
        marks = [mark for _, mark in link._in_flight]
        on_the_way.append(len(marks))
        return arrival

    monkeypatch.setattr(links.Link, "send", count_and_send)
    with mock.patch.object(links, "wait_for", wraps=links.wait_for) as wait_for:
        weighted_sum(params, 0).backward()
    assert max(on_the_way) == 3
    assert wait_for.call_count >= 17
    optimizer.step()


def test_the_norm_does_not_depend_on_the_order_of_arrival(sending):
    def norm(order):
        params = [
            torch.zeros(999, dtype=torch.float64, device=sending, requires_grad=True) for _ in order
        ]
        optimizer = SGD(params, offload="gradients", max_grad_norm=1.0)
        for index in order:
            weighted_sum([params[index]], index).backward()
        optimizer.step()
        return snapshot(optimizer)

    assert_same(norm(range(9)), norm([4, 8, 0, 7, 2, 6, 1, 5, 3]))


def test_a_gradient_whose_memory_the_caller_reuses(sending):
    def loop(model, optimizer):
        weight = model.unused
        buffer = torch.ones_like(weight)
        for _ in range(3):
            weight.backward(buffer)
            buffer.mul_(3)
        optimizer.step()

    assert_same_as_resident(sending, loop)


ZEROINGS = {
    "model": lambda model, _: model.zero_grad(),
    "model, in place": lambda model, _: model.zero_grad(set_to_none=False),
    "optimizer, in place": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "one parameter": lambda model, _: setattr(model.embedding.weight, "grad", None),
    "none": lambda *_: None,
}


@pytest.mark.parametrize("zero", ZEROINGS.values(), ids=ZEROINGS)
def test_zeroing_and_batches_that_are_thrown_away(sending, zero):
    def loop(model, optimizer):
        for _ in range(2):
            backward(model)
            zero(model, optimizer)  # as after a bad batch
            backward(model, 2)
            optimizer.step()
            zero(model, optimizer)
            optimizer.step()

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


def test_parameters_with_gradients_in_only_some_micro_batches(sending):
    def loop(model, optimizer):
        for used_in in (0, 1, None, 2):
            for index, batch in enumerate(batches(3)):
                (model(batch) + (model.unused.sum() if index == used_in else 0)).backward()
            optimizer.step()
            model.zero_grad()

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


def test_parameters_that_are_unfrozen_added_swapped_and_removed(sending):
    params = parameters(sending, shapes=[(50,)] * 4)
    params[1].requires_grad_(False)
    optimizer = SGD(params[:2], offload="gradients")
    assert not params[1].requires_grad
    params[1].requires_grad_()
    optimizer.add_param_group({"params": params[2]})
    weighted_sum(params, 0).backward()
    assert [isinstance(p.grad, HostGradient) for p in params] == [True, True, True, False]

    optimizer.param_groups[0]["params"][0] = params[3]
    optimizer.step()
    for param in params:
        param.grad = None
    weighted_sum(params, 0).backward()
    assert [isinstance(p.grad, HostGradient) for p in params] == [False, True, True, True]
    assert optimizer.memory_report()["by_key"]["grad"] == 3 * params[0].nbytes


def test_the_step_after_swap_tensors_puts_the_hooks_back(sending):
    optimizer = SGD(params := parameters(sending), offload="gradients")
    params[2].requires_grad_(False)
    torch.utils.swap_tensors(params[0], *clones(params[:1]))
    accumulate_and_step(optimizer, steps=1)
    weighted_sum(params, 0).backward()
    assert isinstance(params[0].grad, HostGradient)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_a_shared_weight(sending, reentrant):
    def loop(model, optimizer):
        model.reentrant = reentrant
        model.layers.append(model.layers[0])
        iterate(model, optimizer)

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


def test_autograd_grad_leaves_the_sums_alone(sending):
    def loop(model, optimizer):
        backward(model)
        (taken,) = torch.autograd.grad(model(batches(1)[0]), model.embedding.weight)
        assert type(taken) is torch.Tensor
        model(batches(1)[0]).backward(inputs=[model.embedding.weight])
        optimizer.step()
        return taken

    assert_same_as_resident(sending, loop)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_gradient_with_a_history_keeps_it(sending):
    def loop(model, optimizer):
        backward(model)
        model(batches(1)[0]).backward(create_graph=True)
        model.embedding.weight.grad.square().sum().backward()
        optimizer.step()
        model.zero_grad()

    assert_same_as_resident(sending, loop)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_that_recompiles_between_micro_batches(sending):
    def loop(model, optimizer):
        torch.compiler.reset()
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        for rows in (8, 8, 5):
            compiled(batches(1, device=sending)[0, :rows]).backward()
        torch.compile(optimizer.step, backend="eager")()
        return float(optimizer.grad_norm)

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


@pytest.mark.parametrize("discards", [False, True])
def test_a_backward_pass_that_fails_midway(sending, discards):
    def loop(model, optimizer):
        backward(model)
        with (
            model.layers[1][0].weight.register_hook(mock.Mock(side_effect=KeyError, __name__="")),
            pytest.raises(KeyError),
        ):
            backward(model)
        if discards:
            model.zero_grad()
        iterate(model, optimizer)

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


def test_a_sum_that_an_error_left_half_written_is_refused(sending):
    optimizer = SGD(params := parameters(sending, shapes=[(9000,)]), offload="gradients")
    weighted_sum(params, 0).backward()
    before = snapshot(optimizer)
    with (
        mock.patch.object(links.Link, "send", side_effect=[None, torch.OutOfMemoryError]),
        pytest.raises(torch.OutOfMemoryError),
    ):
        weighted_sum(params, 1).backward()
    with pytest.raises(RuntimeError, match="gradient of parameter 0 of group 0 is gone"):
        optimizer.step()
    assert_same(optimizer, before)
    optimizer.zero_grad()
    accumulate_and_step(optimizer, resident := SGD(clones(params)))
    assert_same(optimizer, resident)


def test_a_dropped_optimizer_takes_its_hooks_and_memory_but_no_gradient(sending):
    model, plain = twins(sending)
    optimizer = ADAMW(model.parameters(), offload="gradients")
    backward(model)
    memory = weakref.ref(model.embedding.weight.grad.host_sum)
    gc.disable()
    try:
        del optimizer
        assert not any(param._post_accumulate_grad_hooks for param in model.parameters())
        assert not any(param._backward_hooks for param in model.parameters())
    finally:
        gc.enable()
    backward(model)
    backward(plain)
    backward(plain)
    ours, theirs = (ADAMW(each.parameters()) for each in (model, plain))
    for optimizer in (ours, theirs):
        optimizer.step()
        optimizer.zero_grad()
    assert_same(ours, theirs)
    assert memory() is None
    backward(model)
    assert type(model.embedding.weight.grad) is torch.Tensor


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_hooks_and_sums_of_its_own(sending, duplicate):
    params = parameters(sending)
    original, resident = ADAMW(params, offload="gradients"), ADAMW(clones(params))
    accumulate_and_step(original, resident)
    weighted_sum(params, 9).backward()
    twin, before = duplicate(original), [param.grad.clone() for param in params]
    accumulate_and_step(twin, resident)
    assert_same(twin, resident)
    assert twin.memory_report() == original.memory_report()
    assert_same([param.grad.clone() for param in params], before)


def test_two_optimizers_of_the_same_parameters_share_the_sums(sending):
    def loop(model, optimizer):
        other = copy.copy(optimizer)
        backward(model, 2)
        other.step()
        optimizer.step()

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


@pytest.mark.parametrize("budget", [0, 100_000, None])
@pytest.mark.parametrize("in_files", [False, True])
def test_files_and_a_budget(sending, compute, tmp_path, budget, in_files):
    offload = on_host(compute, gpu_state_bytes=budget, state_dir=tmp_path if in_files else None)
    optimizer = assert_same_as_resident(sending, iterate, offload, max_grad_norm=1.0)
    report = optimizer.memory_report()
    assert report["by_key"]["grad"] == sum(param.nbytes for param in optimizer.state)
    kind = "file" if in_files else "pinned" if sending == "cuda" else "pageable"
    assert report["by_memory"][kind] >= report["by_key"]["grad"]


@pytest.mark.parametrize("in_files", [False, True])
def test_on_cpu_parameters_nothing_changes(tmp_path, in_files):
    offload = on_host(state_dir=tmp_path if in_files else None)
    optimizer = assert_same_as_resident("cpu", iterate, offload, max_grad_norm=1.0)
    report = optimizer.memory_report()
    assert ("grad" in report["by_key"]) == in_files
    assert report["by_memory"]["file" if in_files else "pageable"] > 0.99 * report["bytes"]


def test_stepping_in_backward_after_earlier_micro_batches(sending, compute, small_buckets):
    def loop(model, optimizer):
        for earlier in (0, 2, 0):
            backward(model, earlier)
            with optimizer.step_in_backward():
                backward(model)

    assert_same_as_resident(sending, loop, on_host(compute))


def test_layouts_and_dtypes(sending, compute):
    def make(**options):
        torch.manual_seed(0)
        plain = parameters(sending, shapes=[(9, 8, 7, 6), (40, 30), (40, 60)])
        odd = [plain[0].to(memory_format=torch.channels_last), plain[1].T, plain[2][:, ::2]]
        params = [torch.nn.Parameter(each.detach()) for each in odd]
        for dtype in (torch.complex64, torch.float64, torch.bfloat16):
            params += parameters(sending, dtype, [(70,)])
        params[-1].grad_dtype = torch.float32
        return MOMENTUM(params, master_weights=True, max_grad_norm=1e9, **options)

    accumulate_and_step(offloaded := make(offload=on_host(compute)), resident := make())
    assert_same(
        (snapshot(offloaded), offloaded.grad_norm), (snapshot(resident), resident.grad_norm)
    )


def test_a_sparse_gradient_gets_the_usual_error(sending):
    table = torch.nn.Embedding(9, 4, sparse=True, device=sending)
    optimizer = ADAMW(table.parameters(), offload="gradients")
    table(torch.tensor([1], device=sending)).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()


@pytest.mark.parametrize("spelling", ["gradients", "Gradients", {"gradients": True}], ids=str)
def test_spellings(sending, spelling):
    optimizer = FusedAdamW(params := parameters(sending, torch.bfloat16), offload=spelling)
    accumulate_and_step(optimizer, steps=1)
    assert optimizer.memory_report()["by_key"].keys() >= {"grad", "master_low16v1"}
    assert optimizer.memory_report()["elements"] == sum(param.numel() for param in params)


@pytest.mark.cuda
def test_the_gpu_holds_a_bounded_number_of_bytes(monkeypatch, after_the_self_check):
    monkeypatch.setattr(links, "BYTES_IN_FLIGHT", 32 << 20)
    late_queues.delay(monkeypatch, "outward")
    params = [torch.zeros(1 << 22, device="cuda", requires_grad=True) for _ in range(48)]
    # The route is fixed, because "auto" may time the link, and the buffers for that would count.
    optimizer = SGD(params, offload=on_host("gpu"), weight_decay=0.0, lr=1.0)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    for _ in range(3):
        sum(param.sum() for param in params).backward()
    optimizer.step()
    assert torch.cuda.max_memory_reserved() - before < 16 * params[0].nbytes
    assert all(param.min() == param.max() == -3 for param in params)


@pytest.mark.cuda
def test_the_gpu_holds_no_more_with_cuda_malloc_async():
    test = f"{__file__}::test_the_gpu_holds_a_bounded_number_of_bytes"
    result = python("-m", "pytest", test, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert "1 passed" in result.stdout


@pytest.mark.cuda
def test_backward_on_side_streams_and_a_model_that_moves_later(monkeypatch):
    late_queues.delay(monkeypatch, "inward", "outward")

    def loop(model, optimizer):
        model.cuda()
        for batch in batches(3, device="cuda"):
            (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(5_000_000)
                model(batch).backward()
            torch.cuda.current_stream().wait_stream(side)
        optimizer.step()
        model.cpu()
        return model.embedding.weight.grad

    optimizer = assert_same_as_resident("cpu", loop, max_grad_norm=1.0)
    assert optimizer.memory_report()["by_memory"]["pinned"] > 0


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_cannot_capture_the_copies():
    optimizer = SGD(params := parameters("cuda"), offload="gradients")
    accumulate_and_step(optimizer, steps=1)
    with (
        pytest.raises(RuntimeError, match="cannot capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        params[0].square().sum().backward()


def hooked_before_the_optimizer(device, hook, loop):
    """Compares a run with offload to one without. Returns the types that .grad had at the step."""

    def run(offload):
        params, kept = parameters(device, shapes=[(50,), (4, 9)]), []
        for param in params:
            param.detach().fill_(1)
            param.register_post_accumulate_grad_hook(lambda p: kept.append(hook(p)))
        optimizer = SGD(params, offload=offload)
        result = loop(params, kept)
        optimizer.step()
        return (result, snapshot(optimizer)), {type(param.grad) for param in params}

    (actual, kinds), (expected, _) = run("gradients"), run(None)
    assert_same(actual, expected)
    return kinds


KEEPERS = {
    "itself": lambda p: p.grad,
    "data": lambda p: p.grad.data,
    "view": lambda p: p.grad.view(-1)[3:],
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_an_earlier_hook_keeps_the_gradient_and_writes_to_it_later(sending, keep):
    def loop(params, kept):
        weighted_sum(params, 0).backward()
        for each in kept:
            each.mul_(3)
        weighted_sum(params, 1).backward()
        return [each.clone() for each in kept]

    assert hooked_before_the_optimizer(sending, keep, loop) == {HostGradient}


def test_an_earlier_hook_that_logs_does_not_stop_the_offload(sending):
    def loop(params, logged):
        weighted_sum(params, 0).backward()
        return logged

    kinds = hooked_before_the_optimizer(sending, lambda p: p.grad.detach().abs().max(), loop)
    assert kinds == {HostGradient}


@pytest.mark.cuda
def test_an_earlier_hook_writes_on_a_stream_of_its_own():
    side = torch.cuda.Stream()

    def scale_later(param):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(5_000_000)
            param.grad.mul_(3)

    def loop(params, _):
        weighted_sum(params, 0).backward()
        torch.cuda.current_stream().wait_stream(side)

    assert hooked_before_the_optimizer("cuda", scale_later, loop) == {HostGradient}


# From the tensor that is assigned to .grad: what its owner keeps, and how that is zeroed.
OWNERS = {
    "itself": (lambda grad: grad, torch.Tensor.zero_),
    "data": (lambda grad: grad.data, torch.Tensor.zero_),
    "view": (lambda grad: grad[1:], torch.Tensor.zero_),
    "storage": (torch.Tensor.untyped_storage, lambda storage: storage.fill_(0)),
    "capsule": (torch.utils.dlpack.to_dlpack, lambda capsule: torch.from_dlpack(capsule).zero_()),
}


@pytest.mark.parametrize(("keep", "zero"), OWNERS.values(), ids=OWNERS)
def test_an_assigned_gradient_stays_for_as_long_as_its_owner_has_it(sending, keep, zero):
    def loop(model, optimizer):
        weight = model.embedding.weight
        weight.grad = torch.ones_like(weight)
        kept = keep(weight.grad)
        backward(model, 2)
        zero(kept)
        del kept
        backward(model)
        assert isinstance(weight.grad, HostGradient) == bool(optimizer._core.gradients)
        optimizer.step()

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


@pytest.mark.parametrize("size", [96 * 96, 2 * 96 * 96], ids=["whole", "part"])
def test_a_gradient_that_backward_takes_from_the_users_buffer(sending, size):
    def loop(model, optimizer):
        flat = model.unused.new_ones(size)
        passed_on = model.unused.clone()
        passed_on.grad_fn.register_hook(lambda *_: (flat[: 96 * 96].view(96, 96),))
        passed_on.sum().backward()
        assert model.unused.grad.data_ptr() == flat.data_ptr()
        flat.mul_(3)
        optimizer.step()

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


def test_gradients_that_autograd_cuts_from_one_tensor_are_offloaded(sending):
    params = parameters(sending, shapes=[(4, 9)] * 3)
    optimizer = SGD(params, offload="gradients")
    torch.cat(params).square().sum().backward()
    assert {type(param.grad) for param in params} == {HostGradient}
    assert_same([param.grad.clone() for param in params], [2 * param for param in params])
    optimizer.step()


def test_a_hook_on_the_accumulating_node_does_not_stop_the_offload(sending):
    model, _ = twins(sending)
    optimizer = ADAMW(model.parameters(), offload="gradients")
    nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in model.layers.parameters()]
    for node in nodes:
        node.register_hook(lambda *_: None)
    backward(model)
    assert {type(param.grad) for param in model.layers.parameters()} == {HostGradient}
    optimizer.step()


def test_batched_gradients_and_saving_see_nothing_of_the_hooks(sending):
    weight = torch.ones(3, device=sending, requires_grad=True)
    optimizer = SGD([weight], offload="gradients")
    rows = torch.eye(3, device=sending)
    assert_same(torch.autograd.grad(2 * weight, weight, rows, is_grads_batched=True)[0], 2 * rows)
    assert_same(through_a_file(weight), weight)
    weight.sum().backward()
    assert isinstance(weight.grad, HostGradient)
    optimizer.step()


def on_threads(work, count):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))


def test_a_gradient_that_arrives_while_the_first_is_being_sent(tmp_path):
    """On the CPU, since a GPU's gradients all come from one thread."""
    weight = torch.zeros(9, requires_grad=True)
    optimizer = SGD([weight], offload=on_host(state_dir=tmp_path))
    second, restart = threading.Thread(target=(2 * weight).sum().backward), HostSum.restart

    def restart_and_let_the_second_in(total, gradient):
        restart(total, gradient)
        second.start()
        second.join(0.2)  # it has to wait for this thread, however long that takes

    with mock.patch.object(HostSum, "restart", restart_and_let_the_second_in):
        weight.sum().backward()
    second.join()
    assert_same(weight.grad.clone(), torch.full((9,), 3.0))
    optimizer.step()


def test_a_gradient_stays_while_another_thread_is_about_to_add_to_it(tmp_path):
    weight = torch.zeros(9, requires_grad=True)
    optimizer = SGD([weight], offload=on_host(state_dir=tmp_path))
    kinds = []

    def let_another_pass_go_first(gradient):
        if gradient[0] == 1:
            on_threads(lambda _: (2 * weight).sum().backward(), 1)
            kinds.append(type(weight.grad))

    weight.register_hook(let_another_pass_go_first)
    weight.sum().backward()
    assert [*kinds, type(weight.grad)] == [torch.Tensor, HostGradient]
    assert_same(weight.grad.clone(), torch.full((9,), 3.0))
    optimizer.step()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_backward_on_several_threads_gives_the_full_sum(sending, set_to_none):
    params = [torch.zeros(3000, device=sending, requires_grad=True) for _ in range(6)]
    start = threading.Barrier(3)
    for param in params:
        param.register_post_accumulate_grad_hook(lambda p: (p.grad.norm(), None)[1])

    def one_pass(index):
        loss = sum((param * 2**index).sum() for param in params[:: (-1) ** index])
        start.wait()
        loss.backward()

    for _ in range(8):
        optimizer = SGD(params, offload="gradients")  # so that the threads make the sums too
        for _ in range(3):
            on_threads(one_pass, 3)
            assert all(param.grad.eq(7).all() for param in params)
            optimizer.zero_grad(set_to_none)
        optimizer.zero_grad()


def test_parameters_that_are_replaced_are_freed_and_the_new_ones_offloaded_at_once(offloading):
    old, model = twins(offloading)
    optimizer = ADAMW(old.parameters(), offload="gradients")
    backward(old)
    watched = [weakref.ref(param) for param in old.parameters()]
    watched.append(weakref.ref(old.embedding.weight.grad.host_sum))
    gc.disable()
    try:
        optimizer.param_groups[0]["params"] = list(model.parameters())
        del old
        assert not any(each() is not None for each in watched)
    finally:
        gc.enable()
    backward(model)
    assert isinstance(model.embedding.weight.grad, HostGradient)
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_dropped_optimizer_does_not_wait_for_a_forward_pass(sending):
    optimizer = SGD(parameters(sending), offload="gradients")
    optimizer.param_groups[0]["params"] = parameters(sending)
    assert len(torch.nn.modules.module._global_forward_pre_hooks) == 1
    del optimizer
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_model_may_be_too_large_for_the_host_until_it_is_sharded(sending, monkeypatch):
    monkeypatch.setattr(meminfo, "free_bytes", lambda: 1 << 16)
    monkeypatch.setattr(meminfo, "free_swap_bytes", lambda: 0)
    whole = torch.nn.Parameter(torch.zeros((), device=sending).expand(1 << 44))
    optimizer = ADAMW([whole], offload="gradients")
    optimizer.param_groups[0]["params"] = parameters(sending)
    accumulate_and_step(optimizer, resident := ADAMW(clones(params_of(optimizer))))
    assert_same(optimizer, resident)
