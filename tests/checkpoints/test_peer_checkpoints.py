"""Loading what apex, DeepSpeed, ColossalAI and TransformerEngine save."""

import copy
import os
import sys

import pytest
import torch

from fused_optim import CPUAdam, FusedAdam, FusedLAMB
from fused_optim.compat import apex, deepspeed
from harness import assert_same, clones, parameters, params_of, step_together, through_a_file


def as_saved_by_a_peer(optimizer, group_step, counts):
    saved = through_a_file(optimizer.torch_state_dict())
    [group] = saved["param_groups"]
    kept = ("params", "lr", "betas", "eps", "weight_decay", "grad_averaging")
    group = {"bias_correction": True, **{key: group[key] for key in kept if key in group}}
    saved["param_groups"] = [group if group_step is None else {**group, "step": group_step}]
    for entry, count in zip(saved["state"].values(), counts, strict=True):
        del entry["step"]
        entry.update({} if count is None else {"step": count})
    return saved


@pytest.mark.parametrize("cls", [FusedAdam, CPUAdam, FusedLAMB, apex.FusedAdam])
@pytest.mark.parametrize(
    ("group_step", "counts"),
    [
        pytest.param(3, [None] * 3, id="in the group"),
        pytest.param(torch.tensor([3], dtype=torch.int32), [None] * 3, id="capturable"),
        pytest.param(0, [0, 0, 3], id="on the last parameter"),
        pytest.param(None, [3] * 3, id="ints"),
    ],
)
def test_each_way_of_keeping_the_count(cls, group_step, counts, device):
    unbroken = cls(parameters(device), lr=0.1, weight_decay=0.1)
    step_together(unbroken, steps=3)
    saved = as_saved_by_a_peer(unbroken, group_step, counts)
    resumed, untouched = cls(clones(params_of(unbroken))), copy.deepcopy(saved)
    resumed.load_state_dict(saved)
    step_together(unbroken, resumed)
    assert_same(resumed, unbroken)
    assert resumed.param_groups[0].get("step") == unbroken.param_groups[0].get("step")
    assert_same(saved, untouched)


@pytest.mark.parametrize("count", [-1, 2.5, "3"])
def test_a_bad_count_in_the_group(count):
    step_together(optimizer := FusedAdam(parameters()))
    with pytest.raises((ValueError, TypeError), match="'step'"):
        optimizer.load_state_dict(as_saved_by_a_peer(optimizer, count, [None] * 3))


@pytest.mark.parametrize(
    ("dtype", "as_remainder"),
    [(torch.bfloat16, False), (torch.bfloat16, True), (torch.half, False)],
)
def test_transformer_engines_masters(dtype, as_remainder, device):
    unbroken = FusedAdam(parameters(device, dtype), master_weights=True)
    step_together(unbroken, steps=3)
    saved = as_saved_by_a_peer(unbroken, 3, [None] * 3)
    for entry, param in zip(saved["state"].values(), params_of(unbroken), strict=True):
        master = unbroken.master_weight(param)
        entry["master_param"] = master.view(torch.int32).to(torch.int16) if as_remainder else master
    resumed = FusedAdam(clones(params_of(unbroken)), master_weights=True)
    resumed.load_state_dict(saved)
    assert_same(resumed, unbroken)


@pytest.fixture
def real(monkeypatch):
    """DeepSpeed compiles its ops with the ninja beside this interpreter."""
    monkeypatch.setenv(
        "PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    )
    return pytest.importorskip("deepspeed.ops")


@pytest.fixture
def only_with_soak(length):
    if length(True, False):
        pytest.skip("needs --soak, because each op takes a minute to compile")


def assert_continues_as(theirs, classes):
    step_together(theirs, steps=3)
    ours = [cls(clones(params_of(theirs))) for cls in classes]
    for optimizer in ours:
        optimizer.load_state_dict(through_a_file(theirs.state_dict()))
    step_together(theirs, *ours, steps=3)
    for optimizer in ours:
        torch.testing.assert_close(params_of(optimizer), params_of(theirs))


@pytest.mark.compiler
@pytest.mark.filterwarnings("ignore")
@pytest.mark.soak
def test_the_real_deepspeed_cpu_adam(real, only_with_soak):
    theirs = real.adam.DeepSpeedCPUAdam(parameters(), lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)
    assert_continues_as(theirs, [FusedAdam, CPUAdam, deepspeed.DeepSpeedCPUAdam])


@pytest.mark.compiler
@pytest.mark.filterwarnings("ignore")
@pytest.mark.soak
@pytest.mark.parametrize(
    ("module", "name", "where"),
    [
        ("lion", "DeepSpeedCPULion", "cpu"),
        ("adagrad", "DeepSpeedCPUAdagrad", "cpu"),
        pytest.param("lion", "FusedLion", "cuda", marks=pytest.mark.cuda),
    ],
)
def test_the_real_deepspeed_lions_and_adagrad(real, only_with_soak, module, name, where):
    theirs = getattr(getattr(real, module), name)(parameters(where), lr=0.01, weight_decay=0.1)
    assert_continues_as(theirs, [getattr(deepspeed, name)])


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore")
def test_the_real_deepspeed_fused_adam(real):
    theirs = real.adam.FusedAdam(parameters("cuda"), lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)
    assert_continues_as(theirs, [FusedAdam, CPUAdam, deepspeed.FusedAdam])


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore")
def test_the_real_deepspeed_fused_lamb(real):
    params = parameters("cuda", shapes=[(5, 7), (1100,)])
    theirs = real.lamb.FusedLamb(params, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)
    assert_continues_as(theirs, [deepspeed.FusedLamb])
