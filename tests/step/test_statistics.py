"""Each tensor's norms, beside those that torch takes before and after the step."""

import copy

import pytest
import torch

import fused_optim
from fused_optim import FusedAdamW, FusedMuon, FusedSGD
from harness import (
    ADAMW,
    INF,
    LAMB,
    MUON,
    NAN,
    assert_same,
    clones,
    every_built_kernel,
    every_class,
    every_optimizer,
    give_grads,
    in_mode,
    no_waiting,
    parameters,
    params_of,
    snapshot,
    step_together,
    twin_of,
)
from models import Network, batches
from norms import assert_statistics, norms_around, weights_of

SHAPES = ((130, 257), (64, 64), (5, 7), (20_001,), (), (0, 3))


@every_class
def test_every_class_measures_and_changes_no_bit(kind, device):
    params = parameters(device, shapes=SHAPES)
    ours, plain = kind(params, statistics=True), kind(clones(params))
    for _ in range(3):
        with norms_around(ours) as expected:
            step_together(ours, plain)
        assert_statistics(ours, expected)
    assert_same(ours, plain)


@every_built_kernel
def test_every_format_and_route(kind, mode, device):
    options = {"max_grad_norm": 0.5, "ema_decay": 0.9, "maximize": True}
    ours = in_mode(kind, mode, device, SHAPES, statistics=True, **options)
    plain = twin_of(ours, kind, mode, **options)
    for _ in range(2):
        with norms_around(ours) as expected:
            step_together(ours, plain)
        assert_statistics(ours, expected)
    assert_same(ours, plain)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.complex64], ids=str)
def test_other_dtypes_and_layouts_on_every_instruction_set(backend, dtype):
    params = parameters(backend, dtype, SHAPES)
    params[1] = torch.nn.Parameter(params[1].detach()[:, ::2])
    ours = FusedAdamW(params, statistics=True, master_weights=False)
    with norms_around(ours) as expected:
        step_together(ours)
    assert_statistics(ours, expected)


@every_optimizer
@pytest.mark.parametrize("offload", [None, {"compute": "cpu"}, {"compute": "gpu"}], ids=str)
def test_a_skipped_step_shows_the_gradient_at_fault(make, offloading, small_chunks, offload):
    params = parameters(offloading, shapes=SHAPES)
    ours = make(params, statistics=True, skip_nonfinite=True, ema_decay=0.5, offload=offload)
    step_together(ours)
    before, params[0].grad[3, 3], params[2].grad[0, 0] = snapshot(ours), INF, NAN
    with norms_around(ours) as expected:
        ours.step()
    assert_statistics(ours, expected)
    assert not ours.statistics()["update_norm"].any()
    assert_same(ours, before)


@pytest.mark.parametrize("kind", [ADAMW, LAMB, MUON], ids=str)
def test_gradients_on_the_host_beside_state_that_is_split(kind, offloading, compute):
    model = Network().to(offloading)
    offload = {"compute": compute, "gradients": True, "gpu_state_bytes": 2000}
    ours = kind(model.parameters(), statistics=True, max_grad_norm=1.0, offload=offload)
    for batch in batches(2):
        model(batch.to(offloading)).backward()
        with norms_around(ours) as expected:
            ours.step()
        assert_statistics(ours, expected)


@pytest.mark.cublas
@pytest.mark.parametrize("offload", [None, "state"])
def test_muons_matrices_count_as_their_parameter(offloading, small_chunks, offload):
    experts, fused, sideways = parameters(offloading, shapes=[(3, 32, 64), (96, 32), (32, 96)])
    sideways = torch.nn.Parameter(sideways.detach().T)  # it has to be copied together
    groups = [
        {"params": [experts], "matrices": "batch"},
        {"params": [fused, sideways], "split_sizes": [64, 16, 16]},
    ]
    ours = FusedMuon(groups, statistics=True, offload=offload)
    with norms_around(ours) as expected:
        step_together(ours)
    assert_statistics(ours, expected)


def test_the_gradient_is_unscaled_and_unclipped(device):
    [weight] = params = parameters(device, shapes=[(100,)])
    ours = FusedSGD(params, lr=0.5, statistics=True, max_grad_norm=2.0)
    scaler = fused_optim.GradScaler(device, growth_interval=1)
    scaler.scale(3 * weight.sum()).backward()
    scaler.step(ours)
    scaler.update()
    table = ours.statistics()
    torch.testing.assert_close(
        [table["grad_norm"].item(), table["update_norm"].item()], [30.0, 1.0], rtol=1e-6, atol=0
    )


def test_parameters_that_do_not_move(device):
    mask, frozen, unused, resting = params = parameters(device, torch.bfloat16, [(300,)] * 4)
    mask.data[0] = -INF
    named = zip(["mask", "frozen", "unused", "resting"], params, strict=True)
    ours = FusedAdamW(named, statistics=True)
    frozen.requires_grad_(False)
    give_grads([mask, unused, resting])
    ours.step()
    unused.grad, ours.param_groups[0]["lr"] = None, 0.0
    ours.step()
    table = ours.statistics()
    assert table["name"] == ["mask", "frozen", "unused", "resting"]
    assert (table["grad_norm"] > 0).tolist() == [True, False, False, True]
    assert not table["update_norm"].any()
    norms = torch.stack([each.norm() for each in weights_of(ours)]).float()
    torch.testing.assert_close(table["weight_norm"].cpu(), norms, rtol=2e-7, atol=0)

    ours.zero_grad()
    ours.step()
    torch.testing.assert_close(ours.statistics()["weight_norm"].cpu(), norms, rtol=2e-7, atol=0)


@pytest.mark.parametrize("kind", [ADAMW, LAMB, MUON], ids=str)
@pytest.mark.parametrize("offload", [None, "state"])
def test_a_step_in_backward_gives_the_same_table(kind, offloading, small_buckets, offload):
    models = [model := Network().to(offloading), copy.deepcopy(model)]
    options = {"statistics": True, "max_grad_norm": None, "offload": offload}
    late, early = (kind(each.named_parameters(), **options) for each in models)
    for batch in batches(2):
        models[0](batch.to(offloading)).backward()
        late.step()
        late.zero_grad()
        with early.step_in_backward():
            models[1](batch.to(offloading)).backward()
        tables = early.statistics(), late.statistics()
        assert tables[0].pop("name") == tables[1].pop("name")
        torch.testing.assert_close(*tables, rtol=2e-7, atol=0)


def test_they_can_be_turned_on_and_off_and_a_table_stays_as_it_is():
    ours = FusedAdamW([{"params": parameters()}, {"params": parameters(shapes=[(3,)])}])
    for is_on in (False, "True", False):
        ours.collects_statistics = is_on
        step_together(ours)
        if is_on:
            table, kept = ours.statistics(), copy.deepcopy(ours.statistics())
            continue
        with pytest.raises(RuntimeError, match="the last step collected no statistics"):
            ours.statistics()
    assert table.pop("name") == kept.pop("name") == ["0.0", "0.1", "0.2", "1.0"]
    assert_same(table, kept)
    with pytest.raises(TypeError, match="statistics must be True or False, not 'often'"):
        ours.collects_statistics = "often"
    with pytest.raises(AttributeError, match="Set collects_statistics"):
        ours.statistics = True


def test_they_take_no_pass_of_their_own(kind):
    reports = [kind(parameters(), statistics=each).cost_report() for each in (False, True)]
    assert reports[0]["passes"] == reports[1]["passes"]
    assert (reports[0] == reports[1]) == kind.is_elementwise


@pytest.mark.compiler
def test_a_rules_hyperparameters_win_over_the_keywords():
    @fused_optim.rule()
    def Rule(p, g, *, statistics=2.0, skip_spikes=3.0):
        return p - statistics * skip_spikes * g

    weight = torch.zeros(1, requires_grad=True)
    ours, weight.grad = Rule([weight], statistics=0.5), torch.ones(1)
    ours.load_state_dict(Rule([weight], statistics=0.5, skip_spikes=4.0).state_dict())
    ours.step()
    assert weight.item() == -2.0
    assert (ours.collects_statistics, ours.skip_spikes) == (False, None)


@pytest.mark.cuda
@pytest.mark.cublas
@every_optimizer
def test_a_graph_collects_them_and_nothing_waits(make):
    ours = make(parameters("cuda", shapes=SHAPES), statistics=True, max_grad_norm=1.0)
    step_together(ours)
    with no_waiting():
        ours.step()
        ours.statistics()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for _ in range(2):
        for param in params_of(ours):
            param.grad.normal_()
        with norms_around(ours) as expected:
            graph.replay()
        assert_statistics(ours, expected)
