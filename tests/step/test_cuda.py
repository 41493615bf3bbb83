"""Streams, graphs and the absence of synchronisation."""

import pytest
import torch

from fused_optim import GradScaler, clip_grad_norm_, ops
from harness import (
    INF,
    Trial,
    assert_same,
    clones,
    each_kind,
    every_kernel,
    give_grads,
    no_waiting,
    parameters,
    params_of,
    python,
    random,
    snapshot,
    step_together,
)

pytestmark = pytest.mark.cuda


class Loop:
    """Unscale, clip, skip and update, with a learning rate that changes on the GPU."""

    def __init__(self, kind, params, scaler_class):
        self.params, self.lr = params, torch.tensor(0.05, device="cuda")
        self.optimizer = kind(params, lr=self.lr, max_grad_norm=0.5, fuse_grad_scaler=True)
        self.scaler = scaler_class("cuda", init_scale=64.0, growth_interval=2)
        self.targets = [torch.zeros_like(param) for param in params]

    def step(self):
        self.optimizer.zero_grad()
        pairs = zip(self.params, self.targets, strict=True)
        self.scaler.scale(sum((p - target).square().sum() for p, target in pairs)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.lr.mul_(0.9)


each_scaler = pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, GradScaler])


@each_scaler
@every_kernel
def test_a_graph_replays_with_the_bits_of_eager(kind, scaler_class):
    params = parameters("cuda", shapes=[(5000,), (3, 3)] + [(2,)] * 40)
    eager, graphed = Loop(kind, params, scaler_class), Loop(kind, clones(params), scaler_class)
    eager.step()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        graphed.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()

    for overflows in (False, True, False, False, False):
        eager.targets[0][7] = graphed.targets[0][7] = INF if overflows else 1.0
        eager.step()
        graph.replay()
        assert bool(graphed.optimizer.step_skipped) == overflows
        assert_same(graphed.optimizer.grad_norm, eager.optimizer.grad_norm)
        assert_same(graphed.optimizer, eager.optimizer)
    assert graphed.scaler.get_scale() == eager.scaler.get_scale()


@every_kernel
def test_a_graph_of_many_launches_and_the_ops(kind):
    def run(optimizer):
        clip_grad_norm_(params_of(optimizer), 2.0)
        ops.scale_([param.grad for param in params_of(optimizer)], 3.0)
        optimizer.step()

    params = parameters("cuda", shapes=[(2, 3)] * 1500)
    eager, graphed = kind(params), kind(clones(params))
    step_together(eager, graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run(graphed)
    for _ in range(2):
        run(eager)
        graph.replay()
    assert_same(graphed, eager)


@every_kernel
def test_two_graphs_and_eager_steps_take_turns(kind):
    params = parameters("cuda")
    eager, mixed = kind(params, max_grad_norm=1.0), kind(clones(params), max_grad_norm=1.0)
    step_together(eager, mixed)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    for graph in (first, second):
        with torch.cuda.graph(graph):
            mixed.step()
    for step in (mixed.step, second.replay, second.replay, first.replay, mixed.step, first.replay):
        eager.step()
        step()
        assert_same(mixed, eager)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("call", [ops.l2norm, lambda tensors: ops.scale_(tensors, 2.0)])
def test_an_op_that_raises_in_a_graph_after_making_a_copy(call):
    gapped = torch.ones(8, device="cuda")[::2]
    with pytest.raises(TypeError, match="dtype"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        call([gapped, torch.ones(2, dtype=torch.int32)])
    assert ops.l2norm([gapped]) == 2


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("device", "message"), [("cuda", "before capturing"), ("cpu", "on CPU")])
@every_kernel
def test_what_a_graph_would_get_wrong_is_refused(kind, device, message):
    trial = Trial(kind, parameters(device))
    if device == "cpu":
        trial.run()
    give_grads(trial.params)
    before = snapshot(trial.optimizer)
    with pytest.raises(RuntimeError, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
        trial.optimizer.step()
    assert_same(trial.optimizer, before)
    trial.run()


def test_those_captures_with_the_async_allocator():
    """There a tensor freed at the wrong moment breaks a replay, or aborts the process."""
    chosen = [__file__, "-k", "graph and (adamw or lamb or an_op)", "-p", "no:cacheprovider"]
    harmless = ["-Wignore:Attempting uncaptured free", "-Wignore:freeAsync() was called"]
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    report = python("-m", "pytest", *chosen, *harmless, **allocator, PYTEST_ADDOPTS="").stdout
    assert " passed" in report
    assert " skipped" not in report


@each_scaler
@every_kernel
def test_nothing_waits_for_the_gpu_even_on_the_first_step(kind, scaler_class):
    loop = Loop(kind, parameters("cuda"), scaler_class)
    with no_waiting():
        for _ in range(3):
            loop.step()
        for norm_type in (2, 0, 3, INF):
            clip_grad_norm_(loop.params, 1.0, norm_type)
        grads = [param.grad for param in loop.params]
        ops.scale_(grads, ops.l2norm(grads, per_tensor=True)[0])
    assert loop.optimizer.state[loop.params[0]]["step"] == 3


@every_kernel
def test_work_goes_on_the_current_stream_and_the_host_runs_ahead(kind):
    params = parameters("cuda")
    plain, side = kind(params, max_grad_norm=1.0), kind(clones(params), max_grad_norm=1.0)
    step_together(plain, side)
    give_grads(params)
    plain.step()
    torch.cuda.synchronize()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        # This gives the stream memory of its own, and a workspace for matrix products.
        step_together(kind(clones(params), max_grad_norm=1.0))
        torch.cuda._sleep(2_000_000_000)
        for param, model in zip(params_of(side), params_of(plain), strict=True):
            param.grad.copy_(model.grad)
        side.step()
        assert not stream.query()
    stream.synchronize()
    assert_same(side, plain)


@each_kind(stands_for_kernels=True, multiplies=False)
def test_a_step_allocates_nothing_of_a_parameters_size(kind):
    optimizer = kind(parameters("cuda", shapes=[(1 << 22,)]), max_grad_norm=1.0)
    step_together(optimizer)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < (4 << 22) / 100


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_kernel
def test_parameters_on_a_gpu_that_is_not_current(kind):
    Trial(kind, [random(5000, "cuda:1"), random(5000, "cuda:0")], max_grad_norm=1.0).run()
    assert torch.cuda.current_device() == 0


def test_importing_and_cpu_steps_start_no_cuda_context():
    script = """
import torch, fused_optim
weights = torch.ones(3)
weights.grad = torch.ones(3)
fused_optim.FusedAdam([weights], max_grad_norm=1.0).step()
print(torch.cuda.is_initialized(), torch._C._cuda_hasPrimaryContext(0))
"""
    assert python("-c", script).stdout.split() == ["False", "False"]
