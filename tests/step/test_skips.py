"""skip_spikes, skipped_steps, and the error after a run of skipped steps."""

import copy
import math
import pickle
import random
import statistics

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as distributed_state

import fused_optim
from fused_optim import FusedAdamW, FusedSGD
from harness import (
    INF,
    NAN,
    assert_same,
    clones,
    every_optimizer,
    no_waiting,
    parameters,
    params_of,
    snapshot,
    through_a_file,
)


def give_norm(optimizer, norm):
    """The first element has all of it."""
    for param in (params := params_of(optimizer)):
        param.grad = torch.zeros_like(param) if param.grad is None else param.grad.zero_()
    params[0].grad.view(-1)[0] = norm


def steps(optimizer, norms):
    """Whether each was skipped."""
    skipped = []
    for norm in norms:
        give_norm(optimizer, norm)
        optimizer.step()
        skipped.append(bool(optimizer.step_skipped))
    return skipped


def some_norms(count):
    """Float32 values, with spikes of many sizes and a few that are not finite."""
    rng = random.Random(0)
    odd = [1.3, 1.5, 2.0, 3.0, 8.0, 0.0, INF, NAN]
    drawn = [rng.choice(odd) if rng.random() < 0.12 else rng.gauss(1, 0.1) for _ in range(count)]
    return torch.tensor(drawn).tolist()


def as_specified(norms, deviations):
    history, skipped = [], []
    for norm in norms:
        last = history[-128:]
        limit = (
            statistics.mean(last) + deviations * statistics.stdev(last) if len(last) >= 64 else INF
        )
        skipped.append(not math.isfinite(norm) or norm > limit)
        history += [norm] * math.isfinite(norm)
    return skipped


@pytest.mark.parametrize("deviations", [0.5, "3"])
@pytest.mark.parametrize("offload", [None, "state"])
def test_it_skips_exactly_the_steps_that_it_should(offloading, deviations, offload):
    ours = FusedAdamW(params := parameters(offloading), skip_spikes=deviations, offload=offload)
    plain, norms = FusedAdamW(clones(params)), some_norms(400)
    expected = as_specified(norms, float(deviations))
    assert steps(ours, norms) == expected
    assert ours.skipped_steps == sum(expected) > sum(not math.isfinite(each) for each in norms)
    steps(plain, [norm for norm, skipped in zip(norms, expected, strict=True) if not skipped])
    assert_same(ours, plain)


@every_optimizer
def test_skipping_starts_after_64_steps_and_changes_nothing(make, device):
    early, ours = (make(parameters(device), skip_spikes=6.0) for _ in range(2))
    assert not any(steps(early, [0.3] * 63 + [100.0]))
    assert not any(steps(ours, [0.3] * 64))
    before = snapshot(ours)
    assert steps(ours, [100.0]) == [True]
    assert_same(ours, before)
    assert ours.grad_norm == 100


def test_a_constant_norm_is_no_spike_and_a_new_level_is_soon_accepted():
    ours = FusedSGD(parameters(), skip_spikes=0.1)
    assert not any(steps(ours, [0.1] * 200))
    ours.skip_spikes = 6.0
    assert 0 < sum(steps(ours, [10.0] * 20)) < 6


@pytest.mark.parametrize("scaler", [fused_optim.GradScaler, torch.amp.GradScaler])
def test_a_spike_is_judged_unscaled_and_leaves_the_loss_scale_alone(device, scaler):
    [weight] = parameters(device, shapes=[(1,)])
    ours = FusedSGD([weight], skip_spikes=6.0)
    scaler = scaler(device, init_scale=1.0, growth_interval=33)
    for slope in [1.0] * 70 + [50.0, INF]:
        ours.zero_grad()
        scaler.scale(slope * weight.sum()).backward()
        scaler.step(ours)
        scaler.update()
        assert ours.step_skipped == (slope > 1)
    assert (scaler.get_scale(), ours.skipped_steps) == (2.0, 2)


def by_state_dict(model, optimizer, fresh, folder):
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    return fresh


def by_folder(model, optimizer, fresh, folder):
    dcp.save(
        {"optimizer": distributed_state.get_optimizer_state_dict(model, optimizer)},
        checkpoint_id=folder,
    )
    loaded = {"optimizer": distributed_state.get_optimizer_state_dict(model, fresh)}
    dcp.load(loaded, checkpoint_id=folder)
    distributed_state.set_optimizer_state_dict(model, fresh, loaded["optimizer"])
    return fresh


def by_our_loader(model, optimizer, fresh, folder):
    dcp.save(
        {"optimizer": distributed_state.get_optimizer_state_dict(model, optimizer)},
        checkpoint_id=folder,
    )
    fused_optim.distributed.load_optimizer(model, fresh, folder)
    return fresh


def by_pickle(model, optimizer, fresh, folder):
    return pickle.loads(pickle.dumps(optimizer))


def by_copy(model, optimizer, fresh, folder):
    return copy.deepcopy(optimizer)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("resume", [by_state_dict, by_folder, by_our_loader, by_pickle, by_copy])
def test_the_history_and_the_count_are_checkpointed(device, tmp_path, resume):
    model, norms = torch.nn.Linear(3, 2, device=device), some_norms(260)
    first, fresh = (FusedAdamW(model.parameters(), skip_spikes=1.0) for _ in range(2))
    steps(fresh, [7.0, NAN])
    skipped = steps(first, norms[:150])
    skipped += steps(resumed := resume(model, first, fresh, tmp_path), norms[150:])
    assert skipped == as_specified(norms, 1.0)
    assert resumed.skipped_steps == sum(skipped)


def test_a_checkpoint_without_a_history_starts_one_again():
    ours = FusedAdamW(params := parameters(), skip_spikes=3.0)
    assert steps(ours, [1.0] * 70 + [9.0])[-1]
    ours.load_state_dict(torch.optim.AdamW(params).state_dict())
    assert (ours.skipped_steps, steps(ours, [99.0])) == (0, [False])


@pytest.mark.parametrize("options", [{"skip_nonfinite": True}, {"skip_spikes": 6}], ids=str)
@pytest.mark.parametrize("offload", [None, "state"])
def test_a_hundred_in_a_row_raise_and_name_the_gradient(offloading, options, offload):
    named = zip(["bad", "good", "fine"], parameters(offloading), strict=True)
    ours = FusedAdamW(named, offload=offload, **options)
    steps(ours, [1.0] * 7 + [NAN] * 99 + [1.0])
    before, lateness = snapshot(ours), offloading == "cuda"
    for _ in range(2):  # it may be caught, and the count in a row then starts again
        steps(ours, [NAN] * (99 + lateness))
        with pytest.raises(RuntimeError, match=r"100 steps.*not finite: 'bad' of shape \(5, 7\)$"):
            steps(ours, [INF])
    assert ours.skipped_steps == 99 + 2 * (100 + lateness)
    assert_same(ours, before)


def test_the_run_goes_on_over_a_checkpoint_and_ends_with_any_step_that_is_taken():
    first, resumed = (FusedSGD(parameters(), skip_nonfinite=True) for _ in range(2))
    steps(first, [NAN] * 60)
    resumed.load_state_dict(first.state_dict())
    steps(resumed, [NAN] * 39)
    with pytest.raises(RuntimeError, match="100 steps"):
        steps(resumed, [NAN])

    first.skip_nonfinite = False
    steps(first, [1.0])
    first.skip_nonfinite = True
    assert all(steps(first, [NAN] * 99))


def test_under_torchs_scaler_the_error_names_the_parameters_nearest_to_the_loss(device):
    params = parameters(device, shapes=[(1,)] * 25)
    ours, scaler = FusedSGD(params, skip_nonfinite=True), torch.amp.GradScaler(device)

    def train():
        for _ in range(101):
            scaler.scale(NAN * sum(params[:20]).sum()).backward()
            scaler.step(ours)
            scaler.update()

    with pytest.raises(RuntimeError, match=r"finite: '0.10'.*'0.19' of .* and 10 earlier ones$"):
        train()
    assert ours.skipped_steps >= 100


def test_a_norm_that_keeps_growing_is_named_as_the_cause():
    with pytest.raises(RuntimeError, match="may keep growing, which skip_spikes"):
        steps(FusedSGD(parameters(), skip_spikes=2), [1.1**step for step in range(170)])


@pytest.mark.parametrize("value", [True, -1, NAN, "often", [6]], ids=repr)
def test_bad_values_are_refused(value):
    with pytest.raises(ValueError, match=r"Invalid skip_spikes.*standard deviations"):
        FusedAdamW(parameters(), skip_spikes=value)


def test_a_step_in_backward_cannot_know_the_norm():
    ours = FusedAdamW(parameters(), skip_spikes=6.0)
    with pytest.raises(RuntimeError, match="skip_spikes needs the norm"), ours.step_in_backward():
        pass


@pytest.mark.cuda
def test_a_graph_skips_and_counts_and_no_step_waits():
    ours, norms = FusedAdamW(parameters("cuda"), skip_spikes=2.0), some_norms(150)
    eager = copy.deepcopy(ours)
    skipped = steps(ours, norms[:1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for norm in norms[1:]:
        give_norm(ours, norm)
        graph.replay()
        skipped.append(bool(ours.step_skipped))
    assert skipped == as_specified(norms, 2.0)
    assert ours.skipped_steps == sum(skipped)

    steps(eager, [1.0])
    with no_waiting():
        for _ in range(210):
            eager.step()
