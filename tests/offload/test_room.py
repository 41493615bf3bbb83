"""An optimizer that the host cannot hold raises early, and "auto" picks a route by the host."""

import mmap
import re

import pytest
import torch

from control_groups import V1, V2, fake_groups
from fused_optim import _C, FusedAdamW
from fused_optim._offload import placement, routes
from fused_optim._options.tables import Tables
from fused_optim._runtime import meminfo
from fused_optim._state.traffic import Pass
from harness import (
    ADAMW,
    LAMB,
    MUON,
    RULE,
    assert_same,
    cases,
    clones,
    give_grads,
    kinds,
    parameters,
    snapshot,
    step_together,
)

SIZE = 1 << 16
ON_CPU, ON_GPU = _C.Route.HOST_STATE_CPU_UPDATE, _C.Route.HOST_STATE_GPU_UPDATE


def sizes(**fields):
    """The text of a group's memory.stat."""
    return "\n".join(f"{name} {size * SIZE}" for name, size in fields.items())


@pytest.fixture
def machine(monkeypatch, tmp_path_factory):
    """Fakes the kernel's files. Numbers count bytes for each of SIZE elements."""

    def configure(own="0::/", mounts=V2, files=(), free=100, swap=0):
        folder = tmp_path_factory.mktemp("kernel")
        texts = {k: v if isinstance(v, str) else v * SIZE for k, v in dict(files).items()}
        texts["meminfo"] = f"MemAvailable: {free * SIZE >> 10} kB\nSwapFree: {swap * SIZE >> 10} kB"
        fake_groups(monkeypatch, folder, own, mounts, texts)
        monkeypatch.setattr(meminfo, "_SYSTEM", folder / "meminfo")

    return configure


@pytest.fixture
def host(machine):
    """Sets the free memory of a host that has no limits."""
    return lambda free: machine(free=free)


def weights(device):
    return parameters(device, torch.bfloat16, [(SIZE // 4,)] * 4)


def first_backward(device, **options):
    optimizer = FusedAdamW(params := weights(device), **options)
    sum(param.sum() for param in params).backward()
    return optimizer


def test_this_process_is_seen_to_take_memory():
    before = meminfo.resident_bytes()
    with mmap.mmap(-1, 1 << 26) as pages:
        pages.write(bytes(1 << 26))
        assert meminfo.resident_bytes() - before == pytest.approx(1 << 26, rel=0.1)
    assert meminfo.free_bytes() > 1 << 26


def group(folder, **files):
    """`swap_max=0` stands for the file memory.swap.max, and likewise for version 1's names."""
    names = {key: re.sub("^(swap|memsw)_", r"\1.", key) for key in files}
    return {f"{folder}/memory.{names[key]}": text for key, text in files.items()}


IN_V2 = ("0::/job/step/task", V2)
IN_V1 = ("4:memory:/job/task\n3:cpu,cpuacct:/\n0::/", V1)
CACHES = {"active_file": 3, "inactive_file": 4, "slab_reclaimable": 1}
NO_V1_LIMIT = "9223372036854771712"
# Each has the free memory and the free swap that are left, on a host that has 100 and 50.
LIMITS = {
    "no groups": ("", [], {}, 100, 50),
    "no limit": (*IN_V2, group("unified/job", max="max", current=70, swap_max="max"), 100, 50),
    "no limit, v1": (
        *IN_V1,
        group("memory/job", limit_in_bytes=NO_V1_LIMIT, memsw_limit_in_bytes=NO_V1_LIMIT),
        100,
        50,
    ),
    "a limit above the host's": (*IN_V2, group("unified/job", max=500, current=1), 100, 50),
    "a container": ("0::/", V2, group("unified", max=30, current=21, swap_max=0), 9, 0),
    "the job's limit, which other tasks use up": (
        *IN_V2,
        group("unified/job", max=40, current=33, swap_max=5, swap_current=3)
        | group("unified/job/step", max="max", current=33, swap_max="max")
        | group("unified/job/step/task", max=20, current=1),
        7,
        2,
    ),
    "another job's limit": (*IN_V2, group("unified/other", max=1, swap_max=0), 100, 50),
    "page cache, but not shared memory, can be reclaimed": (
        *IN_V2,
        group("unified/job", max=40, current=40, swap_max=0)
        | group("unified/job", stat=sizes(file=24, shmem=17, **CACHES)),
        8,
        0,
    ),
    "over the limit": (*IN_V2, group("unified/job", max=5, current=6, swap_max=1), 0, 1),
    "v1 with no swap accounting": (
        *IN_V1,
        group("memory/job", limit_in_bytes=40, usage_in_bytes=35)
        | group("memory/job", stat=sizes(active_file=1, total_active_file=3, total_inactive_file=1))
        | group("memory/job/task", limit_in_bytes=NO_V1_LIMIT, usage_in_bytes=2),
        9,
        50,
    ),
    "v1 with memory and swap together": (
        *IN_V1,
        group("memory/job", limit_in_bytes=40, usage_in_bytes=36, stat=sizes(total_active_file=2))
        | group("memory/job", memsw_limit_in_bytes=45, memsw_usage_in_bytes=38),
        6,
        3,
    ),
    "v1 with swap in use": (
        *IN_V1,
        group("memory/job", limit_in_bytes=40, usage_in_bytes=20)
        | group("memory/job", memsw_limit_in_bytes=40, memsw_usage_in_bytes=35),
        5,
        0,
    ),
    "v1 that may not swap": (
        *IN_V1,
        group("memory/job/task", limit_in_bytes=9, swappiness="0"),
        9,
        0,
    ),
    "no swappiness and no limit": (*IN_V1, group("memory/job/task", swappiness="0"), 100, 50),
    "a v1 container, which sees its own group only": (
        "4:memory:/docker/abc/task",
        ["/docker/abc elsewhere cgroup rw,memory"],
        group("elsewhere/task", limit_in_bytes=9, memsw_limit_in_bytes=9),
        9,
        0,
    ),
}


@pytest.mark.parametrize("case", LIMITS)
def test_offload_has_only_the_room_that_every_control_group_leaves(offloading, machine, case):
    *groups, memory, swap = LIMITS[case]
    machine(*groups, free=100, swap=50)
    assert (meminfo.free_bytes(), meminfo.free_swap_bytes()) == (memory * SIZE, swap * SIZE)
    optimizer = ADAMW(params := weights(offloading), offload="state")
    give_grads(params)
    if memory + swap > 10:
        optimizer.step()
        assert len(optimizer.state) == 4
    else:
        with pytest.raises(MemoryError, match=f"only {(memory + swap) * SIZE / 1e9:.3g} GB"):
            optimizer.step()
        assert not optimizer.state


BFLOAT16, INT8, RANDOM = "state_dtype='bfloat16'", "state_dtype='int8'", "stochastic_rounding=True"
SMALLEST = [f"{RANDOM}, {INT8}", f"{RANDOM}, state_dtype='int4'"]


@pytest.mark.parametrize(
    ("room", "fitting"),
    [
        (11, [BFLOAT16, INT8, RANDOM, *SMALLEST, "offload='state'", "gpu_state_bytes"]),
        (7, [INT8, *SMALLEST, "gpu_state_bytes"]),
        (1, []),
    ],
)
def test_the_error_names_the_bytes_and_what_would_fit(offloading, host, room, fitting):
    host(room)
    with pytest.raises(MemoryError, match=f"needs {12 * SIZE + 16} bytes.*state_dir") as caught:
        first_backward(offloading, offload="gradients")
    options = r"(?<=[:;] )([^;:]+(?= needs)|gpu_state_bytes)"
    assert re.findall(options, str(caught.value)) == fitting


def test_what_the_error_offers_does_fit(offloading, host, tmp_path):
    host(7)
    with pytest.raises(MemoryError) as caught:
        first_backward(offloading, offload="gradients")
    budget = int(re.search(r"gpu_state_bytes=(\d+)", str(caught.value))[1])
    for options in (
        {"offload": "gradients", "state_dtype": "int8"},
        {"offload": {"gradients": True, "gpu_state_bytes": budget}},
        {"offload": {"gradients": True, "state_dir": tmp_path}},
    ):
        optimizer = first_backward(offloading, **options)
        optimizer.step()
        assert len(optimizer.state) == 4


def test_memory_that_is_in_use_shows_at_the_first_gradient_and_loses_none(offloading, host):
    optimizer = FusedAdamW(params := weights(offloading), offload="gradients")
    host(11)
    with pytest.raises(MemoryError):
        params[0].sum().backward()
    assert optimizer.memory_report()["bytes"] == 0
    host(13)
    params[0].sum().backward()
    assert_same(params[0].grad.clone(), torch.full_like(params[0], 2))


@pytest.mark.parametrize("action", ["step", "init_state", "load_state_dict"])
def test_state_that_does_not_fit_changes_nothing(offloading, host, action):
    params = weights(offloading)
    step_together(source := ADAMW(clones(params), master_weights=True))
    host(9)
    optimizer = ADAMW(params, offload="state")
    give_grads(params)
    before, arguments = snapshot(optimizer), [source.state_dict()] * ("load" in action)
    with pytest.raises(MemoryError, match=f"needs {10 * SIZE + 16} bytes"):
        getattr(optimizer, action)(*arguments)
    assert_same(optimizer, before)
    host(11)
    getattr(optimizer, action)(*arguments)
    host(0)  # the state has been made
    optimizer.step()


def test_a_new_group_is_checked_too(offloading, host):
    host(11)
    step_together(optimizer := ADAMW(weights(offloading), offload="state"))
    host(1)
    optimizer.add_param_group({"params": weights(offloading)})
    with pytest.raises(MemoryError, match=f"needs {10 * SIZE + 16} bytes"):
        step_together(optimizer)


@pytest.mark.parametrize(
    ("traffic", "rates", "route"),
    [
        ((10, 2, False, 4), (37e9, 104e9, 16), ON_CPU),
        ((10, 2, False, 4), (41e9, 103e9, 16), ON_CPU),  # measured: 227 ms, and 301 on the GPU
        ((6, 2, False, 2), (41e9, 103e9, 16), ON_GPU),  # measured: 194 ms, and 223 on the CPU
        ((10, 2, False, 4), (37e9, 50e9, 16), ON_GPU),
        ((10, 2, False, 4), (37e9, 16e9, 2), ON_GPU),
        ((4.1, 2, True, 1), (37e9, 104e9, 16), ON_GPU),
        ((4.1, 2, True, 1), (12e9, 104e9, 16), ON_CPU),
    ],
)
def test_the_route_follows_the_rates(traffic, rates, route):
    state, weight, *others = traffic
    adam = routes.Traffic([Pass(weight, weight, weight, state, state)], *others)
    assert routes.faster_route(adam, routes.Rates(*rates)) == route


@pytest.mark.parametrize(
    ("name", "route"),
    [("adamw", ON_CPU), ("lamb", ON_CPU), ("muon", ON_GPU), ("adafactor", ON_GPU)],
)
def test_the_route_counts_every_pass(name, route, offloading):
    """On the CPU's route, each pass would bring the gradient or the weights to the host again."""
    [make] = kinds(name=name)
    params = parameters(offloading, torch.bfloat16, [(8, 8)])
    optimizer = make(params, offload="state", num_threads=16)
    location = optimizer._core.store.locate(
        params[0], optimizer.param_groups[0], Tables.of(optimizer)
    )
    assert location.route == route


@pytest.mark.cuda
@pytest.mark.parametrize("make", cases([ADAMW, LAMB, MUON, RULE]))
def test_only_a_rule_with_the_same_bits_on_both_routes_is_measured_for(make, monkeypatch):
    monkeypatch.setattr(placement, "_ELEMENTS_WORTH_MEASURING", 0)
    routes.measured_rates.cache_clear()
    step_together(make(parameters("cuda"), offload="state"))
    assert routes.measured_rates.cache_info().misses == (make is ADAMW)
