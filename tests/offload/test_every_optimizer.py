"""The `offload` keyword gives every optimizer the weights that it has without."""

import copy
import inspect
import pickle

import pytest
import torch

from fused_optim import CPUAdamW, FusedAdamW, HybridAdam, Offload, rule
from fused_optim.compat import apex
from harness import (
    INF,
    LAMB,
    LION,
    MODES,
    RULE,
    SGD,
    assert_same,
    cases,
    clones,
    every_optimizer,
    give_grads,
    parameters,
    params_of,
    snapshot,
    step_together,
    through_a_file,
)
from models import train, twins

pytestmark = pytest.mark.cublas


# The matrices come first, as Muon's groups have them.
SHAPES = [(130, 211), (0, 3), (5, 7), (130, 211), (211, 64), (), (9000,), (0,)]


def pair(make, device, offload, dtype=torch.bfloat16, **options):
    """An optimizer with resident state, and one with `offload` on copies of its parameters."""
    options = {"master_weights": not options.get("stochastic_rounding"), **options}
    params = parameters(device, dtype, SHAPES)
    return make(params, **options), make(clones(params), offload=offload, **options)


@every_optimizer
@pytest.mark.parametrize(
    "name", ["master", "master-int8", "stochastic-bf16", "int8", "fp16-master-int8", "master-int4"]
)
def test_the_same_bits_on_both_routes(make, name, offloading, compute):
    dtype, options = MODES[name]
    resident, offloaded = pair(make, offloading, Offload(compute=compute), dtype, **options)
    step_together(resident, offloaded, steps=3)
    assert_same(offloaded, resident)
    assert offloaded.memory_report()["by_device"].keys() == {"cpu"}


@every_optimizer
def test_state_in_files_and_a_budget(make, offloading, compute, tmp_path):
    offload = {"compute": compute, "state_dir": tmp_path, "gpu_state_bytes": 50_000}
    resident, offloaded = pair(make, offloading, offload)
    step_together(resident, offloaded, steps=2)
    assert_same(offloaded, resident)
    report = offloaded.memory_report()
    assert report["bytes"] - 50_100 <= report["by_memory"]["file"] < report["bytes"]
    assert report["by_memory"].get("device", 0) <= 50_000


@every_optimizer
@pytest.mark.usefixtures("late_copies")
@pytest.mark.parametrize("device", ["cpu"])
def test_each_stage_waits_for_the_late_copies_of_the_one_before(make, offloading, compute):
    resident, offloaded = pair(make, offloading, Offload(compute=compute))
    step_together(resident, offloaded, steps=2)
    assert_same(offloaded, resident)


def test_lambs_ratios_span_resident_and_offloaded_state(offloading, compute):
    offload = Offload(compute=compute, gpu_state_bytes=300_000)
    resident, offloaded = pair(LAMB, offloading, offload, skip_nonfinite=True)
    step_together(resident, offloaded, steps=2)
    assert_same(*(list(each.trust_ratios().values()) for each in (offloaded, resident)))
    before, params_of(offloaded)[0].grad[0, 0] = snapshot(offloaded), INF
    offloaded.step()
    assert_same(offloaded, before)
    assert all(ratio == 1 for ratio in offloaded.trust_ratios().values())


@pytest.mark.parametrize("make", cases([SGD, LION, RULE]))
def test_stepping_in_backward(make, offloading, compute, small_buckets):
    models = twins(offloading, torch.bfloat16)
    train(models[0], resident := make(models[0].parameters(), master_weights=True))
    offloaded = make(models[1].parameters(), offload=Offload(compute=compute))
    train(models[1], offloaded, in_backward=True)
    assert_same(offloaded, resident)


@every_optimizer
def test_copies_and_pickles_stay_offloaded(make, offloading):
    resident, offloaded = pair(make, offloading, Offload(compute="cpu"))
    step_together(resident, offloaded)
    others = [copy.deepcopy(offloaded), pickle.loads(pickle.dumps(offloaded))]
    step_together(resident, *others)
    for other in others:
        assert_same(other, resident)
        assert other.memory_report()["staging_bytes"] > 0


@pytest.mark.parametrize(
    "spelling", ["state", "State", {}, {"compute": "AUTO"}, Offload()], ids=str
)
@pytest.mark.parametrize("cls", [FusedAdamW, CPUAdamW])
def test_spellings_of_state_are_cpu_adam_and_mean_masters(cls, spelling, offloading):
    params = parameters(offloading, torch.bfloat16)
    given, preset = cls(params, offload=spelling), CPUAdamW(clones(params))
    step_together(given, preset)
    assert_same(given, preset)
    assert given.memory_report() == preset.memory_report()
    assert "master_low16v1" in given.state[params[0]]


@pytest.mark.parametrize("spelling", [None, False, "none"])
def test_spellings_of_no_offload(spelling, offloading):
    step_together(optimizer := FusedAdamW(parameters(offloading), offload=spelling))
    report = optimizer.memory_report()
    assert report["staging_bytes"] == 0
    assert "pinned" not in report["by_memory"]


def test_hydras_mapping_and_a_peers_class(tmp_path):
    offload = pytest.importorskip("omegaconf").OmegaConf.create({"state_dir": str(tmp_path)})
    step_together(optimizer := apex.FusedLAMB(parameters(), offload=offload))
    assert optimizer.memory_report()["by_memory"]["file"] > 0


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ("cpu", ValueError, "Invalid offload: 'cpu'; expected None, 'state'"),
        (True, TypeError, "Invalid offload: True"),
        (["state"], TypeError, "Invalid offload"),
        ({"device": "cpu"}, ValueError, "compute, state_dir, gpu_state_bytes"),
        ({"compute": "npu"}, ValueError, "auto, cpu or gpu"),
        ({"gpu_state_bytes": "1e9"}, TypeError, "gpu_state_bytes must be a number"),
        ({"gradients": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_values(kind, value, error, message):
    with pytest.raises(error, match=message):
        kind(parameters(), offload=value)


def test_a_preset_takes_one_way_of_saying_it():
    with pytest.raises(ValueError, match="either offload or offload_compute"):
        HybridAdam(parameters(), offload="state", offload_compute="cpu")


def test_a_group_may_repeat_the_optimizers_offload_and_still_be_saved():
    offload = Offload(compute="cpu")
    step_together(
        optimizer := LAMB([{"params": parameters(), "offload": offload}], offload=offload)
    )
    (resident := LAMB(clones(params_of(optimizer)))).load_state_dict(
        through_a_file(optimizer.state_dict())
    )
    step_together(optimizer, resident)
    assert_same(resident, optimizer)
    with pytest.raises(ValueError, match="cannot choose"):
        LAMB([{"params": parameters(), "offload": "state"}])


@pytest.mark.compiler
def test_a_rules_own_hyperparameter_named_offload_wins():
    cls = rule()(lambda param, grad, *, offload=0.5: param - offload)
    assert inspect.signature(cls).parameters["offload"].default == 0.5
    optimizer = cls([param := torch.zeros(3)], offload=2.0)
    give_grads([param])
    optimizer.step()
    assert param.tolist() == [-2, -2, -2]
