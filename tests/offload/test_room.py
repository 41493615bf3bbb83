"""An optimizer that the host cannot hold raises early, and "auto" picks a route by the host."""

import re

import pytest
import torch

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


@pytest.fixture
def host(monkeypatch):
    """Sets the host's memory, in bytes for each of SIZE elements."""

    def resize(free, total=100):
        monkeypatch.setattr(meminfo, "free_bytes", lambda: int(free * SIZE))
        monkeypatch.setattr(meminfo, "total_bytes", lambda: int(total * SIZE))
        monkeypatch.setattr(meminfo, "free_swap_bytes", lambda: 0)

    return resize


def weights(device):
    return parameters(device, torch.bfloat16, [(SIZE // 4,)] * 4)


def test_this_machines_memory_is_read():
    assert 0 < meminfo.free_bytes() <= meminfo.total_bytes()
    assert meminfo.resident_bytes() > 0


@pytest.mark.parametrize(
    ("room", "fitting"),
    [
        (11, ["'bfloat16'", "'int8'", "offload='state'", "gpu_state_bytes"]),
        (7, ["'int8'", "gpu_state_bytes"]),
        (1, []),
    ],
)
def test_the_constructor_names_the_bytes_and_what_would_fit(offloading, host, room, fitting):
    host(room, room)
    with pytest.raises(MemoryError, match=f"needs {12 * SIZE + 16} bytes.*state_dir") as caught:
        FusedAdamW(params := weights(offloading), offload="gradients")
    options = r"'bfloat16'|'int8'|offload='state'|gpu_state_bytes"
    assert re.findall(options, str(caught.value)) == fitting
    assert not any(param._post_accumulate_grad_hooks for param in params)


def test_what_the_error_offers_does_fit(offloading, host, tmp_path):
    host(7, 7)
    with pytest.raises(MemoryError) as caught:
        FusedAdamW(weights(offloading), offload="gradients")
    budget = int(re.search(r"gpu_state_bytes=(\d+)", str(caught.value))[1])
    for options in (
        {"offload": "gradients", "state_dtype": "int8"},
        {"offload": {"gradients": True, "gpu_state_bytes": budget}},
        {"offload": {"gradients": True, "state_dir": tmp_path}},
    ):
        optimizer = FusedAdamW(params := weights(offloading), **options)
        sum(param.sum() for param in params).backward()
        optimizer.step()
        assert len(optimizer.state) == 4


def test_memory_that_is_in_use_shows_at_the_first_gradient_and_loses_none(offloading, host):
    host(11)
    optimizer = FusedAdamW(params := weights(offloading), offload="gradients")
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
    host(9, 9)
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
