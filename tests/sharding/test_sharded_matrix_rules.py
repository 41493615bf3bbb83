"""NorMuon and the rules that orthogonalise take their sums over whole matrices, on any ranks."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from test_sharded_muon import (
    ON_A_GRID,
    ON_A_ROW,
    assert_same_on_all_ranks,
    assert_step_alike,
    both,
    count_collectives,
    small_waves,
)
from torch.distributed.tensor import Shard
from ways import WAYS

from fused_optim import FusedMuon
from harness import MODES, assert_same, params_of
from matrix_rules import CONVERGING, RULES, has_whole_columns
from meshes import gathered, give_known_gradients, grid, offloading_here, placed_like, row, whole
from rank_pool import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.cublas, pytest.mark.compiler]


def normuon(groups, **options):
    return FusedMuon(groups, beta2=0.9, ns_coefficients=CONVERGING, ns_steps=3, **options)


def pair(name, layouts, mesh, mode=None, **options):
    dtype, precision = MODES.get(mode, (torch.float32, {}))
    layouts = [each for each in layouts if name != "columns" or has_whole_columns(each)]
    cls = RULES[name].cls if name in RULES else normuon
    return both(layouts, mesh, dtype, cls=cls, **precision, **options)


def assert_has_the_same_state(shared, alone):
    for ours, expected in zip(gathered(shared), gathered(alone), strict=True):
        assert ours.keys() == expected.keys()
        for key in ours.keys() & {"variance_neuron", "row", "column", "peak"}:
            torch.testing.assert_close(ours[key], expected[key], rtol=0.05, atol=0)


def on_any_mesh(name, mode):
    mesh, layouts = (grid()[0], ON_A_GRID) if dist.get_world_size() == 4 else (row()[0], ON_A_ROW)
    with offloading_here(), small_waves():
        shared, alone = pair(name, layouts, mesh, mode, statistics=True)
        assert_step_alike(shared, alone)
    assert_has_the_same_state(shared, alone)
    assert_same_on_all_ranks(shared)
    norms = [each.statistics()["update_norm"] for each in (shared, alone)]
    torch.testing.assert_close(*norms, rtol=0.02, atol=0)


def among_replicas(name):
    shared, alone = pair(name, ON_A_ROW, None, replica_group="world")
    assert_step_alike(shared, alone)
    assert_same_on_all_ranks(shared)
    assert count_collectives(shared) == (1, 1)


def with_a_group_of_plain_muon_in_the_wave():
    layouts = [ON_A_ROW[6], (*ON_A_ROW[0][:2], {"beta2": None}), ON_A_ROW[2]] * 4
    shared, alone = pair("normuon", layouts, row()[0])
    assert_step_alike(shared, alone)
    assert count_collectives(shared) == (2, 3)


def with_an_error_or_no_gradient_on_one_rank():
    shared, alone = pair("rows", ON_A_ROW, row()[0])
    assert_step_alike(shared, alone)
    before, group = copy.deepcopy(gathered(shared)), shared.param_groups[6]
    give_known_gradients(params_of(shared), 0)
    spoiled = {"lr": -1.0} if dist.get_rank() == 1 else {}
    must_raise = pytest.raises((ValueError, RuntimeError), match=r"learning rate|refused")
    # A rank on a GPU does not wait to find out.
    expectation = must_raise if spoiled or DEVICE == "cpu" else contextlib.nullcontext()
    with mock.patch.dict(group, spoiled), expectation:
        shared.step()
    assert_same(gathered(shared), before)
    params_of(shared)[6].grad = None
    shared.step()
    assert [state["step"] for state in gathered(shared)[5:8]] == [3, 2, 3]


def saved_or_resumed(way, path, resumes):
    layouts = [ON_A_ROW[6], ON_A_ROW[7], ON_A_ROW[12], ((6, 64, 3, 3), [Shard(1)], {})]
    shared, alone = pair("normuon", layouts, row()[0])
    model = torch.nn.ParameterList(params_of(shared))
    assert_step_alike(shared, alone)
    if not resumes:
        torch.save(gathered(shared), path / f"{dist.get_rank()}.pt")
        WAYS[way][0](model, shared, path / "optimizer")
        return
    assert_step_alike(shared, alone)
    for param, saved in zip(model, expected := torch.load(path / "0.pt"), strict=True):
        param.data.copy_(placed_like(param, saved["weights"]))
    WAYS[way][1](model, shared, path / "optimizer")
    assert_same(gathered(shared), expected)
    assert whole(shared.state[model[1]]["variance_neuron"]).shape == (17, 1, 1, 1)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, None) for name in ("normuon", *RULES)),
        *(("normuon", mode) for mode in ("master-int8", "offloaded-to-cpu")),
    ],
)
@pytest.mark.parametrize("count", [3, 4])
def test_on_any_mesh(ranks, device, count, name, mode):
    ranks.run(device, count, on_any_mesh, name, mode)


@pytest.mark.parametrize("name", ["normuon", "rows"])
def test_among_replicas(ranks, device, name):
    ranks.run(device, 3, among_replicas, name)


@pytest.mark.parametrize(
    "scenario", [with_a_group_of_plain_muon_in_the_wave, with_an_error_or_no_gradient_on_one_rank]
)
def test_on_three_ranks(ranks, device, scenario):
    ranks.run(device, 3, scenario)


@pytest.mark.parametrize("way", ["sharded", "full", "load_optimizer"])
def test_saved_on_two_ranks_and_resumed_on_three(ranks, device, way, tmp_path):
    ranks.run(device, 2, saved_or_resumed, way, tmp_path, False)
    ranks.run(device, 3, saved_or_resumed, way, tmp_path, True)
