"""OpenMP, other threads, forks and the floating-point mode."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from control_groups import V1, V2, fake_groups
from fused_optim import ops
from fused_optim._runtime import threads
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


FORKS = """
import os, signal, threading, traceback, numpy, torch, fused_optim

def tasks():
    return set(os.listdir("/proc/self/task"))

def step(threads):
    weights, grad = map(torch.from_numpy, numpy.ones((2, 1_000_000), "float32"))
    weights.grad = grad
    optimizer = fused_optim.FusedLAMB([weights], lr=0.5)
    optimizer.step()
    assert (round(float(weights[-1]), 4), float(fused_optim.ops.l2norm([grad]))) == (0.5, 1000)
    assert fused_optim._runtime.threads.thread_count() == threads
    assert torch.get_num_threads() == 4

def on_four():
    step(4)

def on_one():
    step(1)

def fork(*calls):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            for call in calls:
                call()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def on_a_thread(*calls):
    done = []
    thread = threading.Thread(target=lambda: done.append([call() for call in calls]))
    thread.start()
    thread.join()
    assert done

def use_openmp():
    torch.ones(1_000_000).sum()

torch.set_num_threads(4)
small = torch.ones(1)
small.grad = torch.ones(1)
fused_optim.FusedLAMB([small]).step()  # imports what every child would, and needs no OpenMP
fork(on_four, lambda: fork(on_one), on_four)
fork(lambda: fork(use_openmp, on_four))
on_a_thread(use_openmp, lambda: fork(on_one))
use_openmp()
fork(on_one, lambda: fork(on_one), lambda: on_a_thread(on_four, lambda: fork(on_one)), on_one)
on_a_thread(lambda: fork(on_four))
before = tasks()
fork()
use_openmp()
assert tasks() <= before, "forking has restarted the parent's threads"
"""


def test_a_forked_child_has_torchs_threads_unless_openmp_would_hang():
    python("-c", FORKS, CUDA_VISIBLE_DEVICES="")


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
ACCELERATE = {**ONE, "ACCELERATE_MIXED_PRECISION": "no"}
SLURM = {**ONE, "SLURM_NTASKS_PER_NODE": "8"}
UNEVEN = {**ONE, "SLURM_TASKS_PER_NODE": "2(x3),1,12(x10)", "SLURM_CPUS_ON_NODE": "24"}


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Sets the environment, and the cores of this process and of its parent. It has no quota."""
    monkeypatch.setattr(threads, "_launcher_share", threads._launcher_share.__wrapped__)
    fake_groups(monkeypatch, tmp_path, "0::/", V2, {})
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
        (ACCELERATE, 24, 96, 24),
        (SLURM, 12, 96, 12),
        (SLURM, 96, 96, 12),
        ({**SLURM, "SLURM_CPUS_PER_TASK": "12"}, 12, 12, 12),
        ({**SLURM, "SLURM_CPUS_ON_NODE": "16"}, 16, 96, 2),
        ({**SLURM, "SLURM_CPUS_PER_TASK": "96", "LOCAL_WORLD_SIZE": "8"}, 96, 96, 12),
        ({**ONE, "SLURM_TASKS_PER_NODE": "8", "SLURM_CPUS_PER_TASK": "12"}, 12, 96, 12),
        ({**ONE, "SLURM_TASKS_PER_NODE": "4(x2)", "SLURM_CPUS_PER_TASK": "12"}, 48, 96, 12),
        ({**UNEVEN, "SLURM_NODEID": "2"}, 24, 96, 12),
        ({**UNEVEN, "SLURM_NODEID": "3"}, 24, 96, 24),
        ({**UNEVEN, "SLURM_NODEID": "13"}, 24, 96, 2),
        ({**UNEVEN, "SLURM_STEP_TASKS_PER_NODE": "3", "SLURM_NTASKS_PER_NODE": "8"}, 24, 96, 8),
        ({**SLURM, "SLURM_NODEID": "3"}, 96, 96, 12),
        ({**ACCELERATE, "SLURM_TASKS_PER_NODE": "8"}, 8, 8, 8),
        ({**ACCELERATE, "SLURM_STEP_TASKS_PER_NODE": "2"}, 8, 8, 4),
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
    ("own", "mounts", "files"),
    [
        (
            "0::/job/task",
            V2,
            {"unified/job/cpu.max": "1200000 100000", "unified/job/task/cpu.max": "max 100000"},
        ),
        ("0::/elsewhere", V2, {"unified/cpu.max": "1200000 100000"}),
        (
            "4:cpuset:/\n3:cpu,cpuacct:/job/task\n0::/",
            V1,
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": 60,
                "cpu,cpuacct/job/cpu.cfs_period_us": 5,
                "cpu,cpuacct/job/task/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/job/task/cpu.cfs_period_us": 5,
            },
        ),
    ],
)
def test_the_ranks_share_the_quota_of_any_control_group_around_them(
    host, monkeypatch, tmp_path, own, mounts, files
):
    host({**ONE, "LOCAL_WORLD_SIZE": "4"}, 96, 96)
    fake_groups(monkeypatch, tmp_path, own, mounts, files)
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
