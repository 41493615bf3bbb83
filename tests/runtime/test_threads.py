"""OpenMP, other threads, forks and the floating-point mode."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fused_optim import ops
from fused_optim._runtime import cores, threads
from harness import STATEFUL, Trial, assert_same, clones, give_grads, parameters, python

LARGE = [(200_000,)]


def test_steps_from_other_threads_at_once(kind, device):
    params = parameters(device, shapes=LARGE)
    give_grads(params)

    def train(_):
        [param] = clones(params)
        param.grad = params[0].grad
        optimizer = kind([param], max_grad_norm=1.0)
        for _ in range(5):
            optimizer.step()
        return optimizer

    with ThreadPoolExecutor(3) as pool:
        for optimizer in pool.map(train, range(3)):
            assert_same(optimizer, train(None))


def test_a_forked_child_does_not_hang():
    script = """
import os, signal, torch, fused_optim
def step():
    weights = torch.from_numpy(__import__("numpy").ones(1_000_000, "float32"))
    weights.grad = grad
    fused_optim.FusedLAMB([weights], lr=0.5, num_threads=4).step()
    return round(float(weights[-1]), 4), float(fused_optim.ops.l2norm([grad]))
torch.set_num_threads(4)
grad = torch.ones(1_000_000)
assert step() == (0.5, 1000)
if os.fork() == 0:
    signal.alarm(30)
    os._exit(0 if step() == (0.5, 1000) else 1)
assert os.wait()[1] == 0
"""
    python("-c", script, CUDA_VISIBLE_DEVICES="")


def test_the_threads_asked_for_run_on_torchs_one_openmp_runtime():
    script = """
import fused_optim, os, re, torch
weights = torch.ones(1_000_000)
weights.grad = torch.ones(1_000_000)
fused_optim.CPUAdam([weights]).step()
before = len(os.listdir("/proc/self/task"))
fused_optim.CPUAdam([weights], num_threads=5).step()
print(len(os.listdir("/proc/self/task")) - before)
print(len(set(re.findall(r"\\S*/lib[gi]?omp\\S*", open("/proc/self/maps").read()))))
"""
    assert python("-c", script, OMP_NUM_THREADS="1").stdout.split() == ["4", "1"]


ONE = {"OMP_NUM_THREADS": "1"}
SLURM = {**ONE, "SLURM_NTASKS_PER_NODE": "8"}


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Sets the environment, and the cores of this process and of its parent. It has no quota."""
    monkeypatch.setattr(threads, "_launcher_share", threads._launcher_share.__wrapped__)
    monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)

    def configure(environment, own, parents):
        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {*range(parents if pid else own)})

    return configure


@pytest.mark.parametrize(
    ("environment", "own", "parents", "expected"),
    [
        ({**ONE, "LOCAL_WORLD_SIZE": "4"}, 24, 24, 6),
        ({**ONE, "OMPI_COMM_WORLD_LOCAL_SIZE": "48"}, 24, 24, 1),
        ({**ONE, "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 48, 96, 12),  # bound to sockets
        ({**ONE, "ACCELERATE_MIXED_PRECISION": "no"}, 24, 96, 24),
        (SLURM, 12, 96, 12),
        (SLURM, 96, 96, 12),
        ({**SLURM, "SLURM_CPUS_PER_TASK": "12"}, 12, 12, 12),
        ({**SLURM, "SLURM_CPUS_ON_NODE": "16"}, 16, 96, 2),
        ({**SLURM, "SLURM_CPUS_PER_TASK": "96", "LOCAL_WORLD_SIZE": "8"}, 96, 96, 12),
        (ONE, 24, 24, 1),
        ({"LOCAL_WORLD_SIZE": "4"}, 24, 24, 1),
    ],
)
def test_a_ranks_share_of_the_cores(host, monkeypatch, environment, own, parents, expected):
    host(environment, own, parents)
    assert threads.thread_count() == expected
    assert threads.thread_count(5) == 5
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert threads.thread_count() == 3


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/task", {"job/cpu.max": "1200000 100000", "job/task/cpu.max": "max 100000"}),
        ("0::/elsewhere", {"cpu.max": "1200000 100000"}),
        (
            "3:cpu,cpuacct:/job/task",
            {"cpu/job/cpu.cfs_quota_us": "60", "cpu/job/cpu.cfs_period_us": "5"},
        ),
    ],
)
def test_the_ranks_share_the_quota_of_any_control_group_around_them(host, tmp_path, own, files):
    host({**ONE, "LOCAL_WORLD_SIZE": "4"}, 96, 96)
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.thread_count() == 3


@pytest.mark.parametrize("kind", [kind for kind in STATEFUL if "sum" not in kind.buffers], ids=str)
def test_decaying_state_never_lingers_in_the_denormals(kind, backend):
    """A CPU takes a hundred times longer over those."""
    [param] = parameters(backend, shapes=LARGE)
    optimizer = kind([param], weight_decay=0.0)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    buffer = optimizer.state[param][kind.buffers[0]].fill_(torch.finfo().smallest_normal * 1.05)
    optimizer.step()
    assert not buffer.view(torch.int32).any()


@pytest.mark.parametrize("flushing", [False, True])
def test_every_threads_floating_point_mode_is_left_as_it_was(kind, flushing):
    tiny = torch.full(LARGE[0], 1e-37)
    before = (tiny * 0.01).view(torch.int32)  # starts the workers, which inherit their mode
    assert before.all()
    torch.set_flush_denormal(flushing)
    try:
        before = (tiny * 0.01).view(torch.int32)
        Trial(kind, parameters(shapes=LARGE), max_grad_norm=1.0).run(steps=1)
        ops.scale_([tiny.clone()], 2.0)
        assert_same((tiny * 0.01).view(torch.int32), before)
    finally:
        torch.set_flush_denormal(False)
