"""The classes of fused_optim.compat."""

import copy
import inspect

import pytest
import torch

import fused_optim
from fused_optim.compat import apex, colossalai, deepspeed
from harness import (
    INF,
    assert_same,
    clones,
    give_grads,
    parameters,
    params_of,
    snapshot,
    step_together,
    through_a_file,
)

_ADAM = "lr=0.001 bias_correction=True betas=(0.9,0.999) eps=1e-08"
_SGD = (
    "params lr=<requiredparameter> momentum=0 dampening=0 weight_decay=0 nesterov=False "
    "wd_after_momentum=False"
)
_COLOSSAL_CPU = (
    f"model_params {_ADAM} weight_decay=0 adamw_mode=True nvme_offload_fraction=0.0 "
    "nvme_offload_dir=None"
)
_FUSED_ADAM = f"params {_ADAM} adam_w_mode=True weight_decay=0.0 amsgrad=False set_grad_none=True"
SIGNATURES = {
    apex.FusedAdam: f"{_FUSED_ADAM} capturable=False master_weights=False",
    deepspeed.FusedAdam: _FUSED_ADAM,
    colossalai.FusedAdam: _FUSED_ADAM.replace("adam_w_mode", "adamw_mode"),
    deepspeed.DeepSpeedCPUAdam: (
        f"model_params {_ADAM} weight_decay=0 amsgrad=False adamw_mode=True "
        "fp32_optimizer_states=True"
    ),
    colossalai.CPUAdam: _COLOSSAL_CPU,
    colossalai.HybridAdam: _COLOSSAL_CPU,
    apex.FusedLAMB: (
        f"params {_ADAM.replace('08', '06')} weight_decay=0.01 amsgrad=False adam_w_mode=True "
        "grad_averaging=True set_grad_none=True max_grad_norm=1.0 use_nvlamb=False"
    ),
    deepspeed.FusedLamb: (
        f"params {_ADAM} eps_inside_sqrt=False weight_decay=0.0 max_grad_norm=0.0 max_coeff=10.0 "
        "min_coeff=0.01 amsgrad=False"
    ),
    apex.FusedSGD: f"{_SGD} materialize_master_grads=True set_grad_none=False",
    colossalai.FusedSGD: _SGD,
    apex.FusedAdagrad: (
        "params lr=0.01 eps=1e-10 weight_decay=0.0 set_grad_none=True adagrad_w_mode=False"
    ),
    deepspeed.FusedLion: "params lr=0.001 betas=(0.9,0.999) weight_decay=0.0 set_grad_none=True",
    deepspeed.DeepSpeedCPULion: (
        "model_params lr=0.001 betas=(0.9,0.999) weight_decay=0 fp32_optimizer_states=True"
    ),
    deepspeed.DeepSpeedCPUAdagrad: (
        "model_params lr=0.01 eps=1e-10 weight_decay=0 amsgrad=False fp32_optimizer_states=True"
    ),
}
ADAMS = list(SIGNATURES)[:6]
COUNTING = [apex.FusedAdam, apex.FusedLAMB, colossalai.FusedAdam]


def name_of(cls):
    return f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"


@pytest.mark.parametrize("cls", SIGNATURES, ids=name_of)
def test_signature_hooks_copies_and_checkpoints(cls, device):
    *named, _ = inspect.signature(cls).parameters.values()
    shown = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in named]
    assert " ".join(text.replace(" ", "") for text in shown) == SIGNATURES[cls]
    with pytest.raises(TypeError, match="no_such_option"):
        cls(parameters(), 0.1, no_such_option=1)

    optimizer, calls = cls(parameters(device), 0.1), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    step_together(optimizer)
    assert (optimizer.step(lambda: 3.0), calls) == (3.0, [1, 1])
    resumed = cls(clones(params_of(optimizer)), 0.5)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    others = [resumed, copy.deepcopy(optimizer)]
    step_together(optimizer, *others)
    for other in others:
        assert_same(other, optimizer)
        assert other.param_groups[0].get("step") == optimizer.param_groups[0].get("step")
        other.zero_grad()


@pytest.mark.parametrize("cls", ADAMS, ids=name_of)
@pytest.mark.parametrize("decoupled", [False, True])
def test_the_adams_are_fused_adam(cls, decoupled, device):
    mode = "adamw_mode" if "adamw_mode" in SIGNATURES[cls] else "adam_w_mode"
    params = parameters(device)
    ours = cls(params, 0.1, False, (0.5, 0.6), 1e-3, weight_decay=0.2, **{mode: decoupled})
    options = {"bias_correction": False, "decoupled_weight_decay": decoupled}
    plain = fused_optim.FusedAdam(clones(params), 0.1, (0.5, 0.6), 1e-3, 0.2, **options)
    step_together(ours, plain, steps=2)
    assert_same(ours, plain)


def test_the_lions_and_adagrads_pass_their_arguments_on(device):
    params, lion = parameters(device), (0.1, (0.5, 0.6), 0.2)
    adagrad = {"lr": 0.1, "eps": 0.3, "weight_decay": 0.2}
    plain = fused_optim.FusedLion(clones(params), *lion)
    for cls in (deepspeed.FusedLion, deepspeed.DeepSpeedCPULion):
        step_together(ours := cls(clones(params), *lion), twin := copy.deepcopy(plain), steps=2)
        assert_same(ours, twin)
    plain = fused_optim.FusedAdagrad(clones(params), **adagrad)
    for cls in (apex.FusedAdagrad, deepspeed.DeepSpeedCPUAdagrad):
        step_together(ours := cls(clones(params), **adagrad), twin := copy.deepcopy(plain), steps=2)
        assert_same(params_of(ours), params_of(twin))


def test_apexs_adagrad_decouples_its_decay_and_a_checkpoint_does_not_change_that(device):
    optimizer = apex.FusedAdagrad(
        [param := torch.full((3,), 2.0, device=device)], 0.5, 1.0, 0.25, adagrad_w_mode=True
    )
    group = {"lr": 0.5, "eps": 1.0, "weight_decay": 0.25, "params": [0]}
    optimizer.load_state_dict(
        {"state": {0: {"sum": torch.full((3,), 33.0)}}, "param_groups": [group]}
    )
    param.grad = torch.full_like(param, 4.0)
    optimizer.step()
    assert param.tolist() == [2 - 0.5 * (4 / (7 + 1) + 0.25 * 2)] * 3


@pytest.mark.parametrize("name", ["DeepSpeedCPULion", "DeepSpeedCPUAdagrad"])
def test_deepspeeds_checkpoints_load_and_adams_do_not(name):
    """With the keys that DeepSpeed 0.20 saves. Its Lion has a second buffer that stays zero."""
    is_lion = "Lion" in name
    optimizer = getattr(deepspeed, name)(params := parameters(shapes=[(3,)]))
    entry = {"step": 4, "exp_avg_sq": torch.full((3,), 0.0 if is_lion else 2.0)}
    entry |= {"exp_avg": torch.full((3,), 2.0)} if is_lion else {}
    group = {"betas": (0.5, 0.6)} if is_lion else {"eps": 0.1}
    group |= {"lr": 0.25, "weight_decay": 0, "amsgrad": False, "params": [0]}
    optimizer.load_state_dict({"state": {0: entry}, "param_groups": [group]})
    key = "exp_avg" if is_lion else "exp_avg_sq"
    assert_same(optimizer.state[params[0]], {"step": torch.tensor(4.0), key: entry[key]})
    step_together(adam := deepspeed.DeepSpeedCPUAdam(clones(params)))
    with pytest.raises(ValueError, match="cannot load it"):
        optimizer.load_state_dict(adam.state_dict())


def test_lamb_and_sgd_pass_their_arguments_on(device):
    params = parameters(device)
    lamb = {"grad_averaging": False, "max_grad_norm": 0.5, "use_nvlamb": True, "weight_decay": 0}
    sgd = (0.1, 0.9, 0.5, 0.2, False)
    for ours, plain in [
        (apex.FusedLAMB(clones(params), **lamb), fused_optim.FusedLAMB(clones(params), **lamb)),
        *(
            (
                cls(clones(params), *sgd, True),
                fused_optim.FusedSGD(clones(params), *sgd, wd_after_momentum=True),
            )
            for cls in (apex.FusedSGD, colossalai.FusedSGD)
        ),
    ]:
        step_together(ours, plain, steps=2)
        assert_same(ours, plain)


@pytest.mark.parametrize("cls", [colossalai.FusedAdam, colossalai.HybridAdam], ids=name_of)
def test_div_scale(cls, device):
    scaled, plain = cls(params := parameters(device), eps=0.1), cls(clones(params), eps=0.1)
    step_together(plain)
    for param, model in zip(params, params_of(plain), strict=True):
        param.grad = 8 * model.grad
    scaled.step(div_scale=8.0)
    assert_same(scaled, plain)


@pytest.mark.parametrize("cls", COUNTING, ids=name_of)
def test_the_groups_step_is_live(cls, device):
    optimizer = cls(parameters(device))
    [group] = optimizer.param_groups
    assert "step" not in group
    give_grads(group["params"][:2])
    optimizer.step()
    step_together(optimizer)
    assert group["step"] == 2
    assert [int(entry["step"]) for entry in optimizer.state.values()] == [2, 2, 1]

    resumed = cls(clones(group["params"]))
    resumed.load_state_dict(saved := copy.deepcopy(optimizer.state_dict()))
    step_together(optimizer, resumed)
    assert_same(resumed, optimizer)

    group["step"] = saved["param_groups"][0]["step"] = 100
    resumed.load_state_dict(saved)
    (fresh := cls(parameters(device))).param_groups[0]["step"] = 100
    for each in (optimizer, resumed, fresh):
        step_together(each)
        assert each.param_groups[0]["step"] == 101
        assert all(entry["step"] == 101 for entry in each.state.values())


def test_a_written_count_is_a_tensor_in_an_idle_parameter_too(device):
    """A distributed checkpoint stores a number in another way than a tensor."""
    step_together(optimizer := apex.FusedAdam(params := parameters(device)))
    optimizer.param_groups[0]["step"], params[0].grad = 100, None
    optimizer.step()
    assert_same(optimizer.state_dict()["state"][0]["step"], torch.tensor(100.0))
    step_together(optimizer)
    assert optimizer.state[params[0]]["step"] == 101


def test_a_capturable_count_is_a_tensor_again_after_a_load(device):
    """A graph that is captured next would otherwise set the count anew in each replay."""
    saved, resumed = (apex.FusedAdam(parameters(device), capturable=True) for _ in range(2))
    step_together(saved, steps=2)
    resumed.load_state_dict(copy.deepcopy(saved.state_dict()))
    torch.testing.assert_close(resumed.param_groups[0]["step"], saved.param_groups[0]["step"])


def test_a_skipped_step_is_not_counted(device):
    optimizer, scaler = apex.FusedAdam(params := parameters(device)), fused_optim.GradScaler(device)
    for factor in (1, INF, 1):
        optimizer.zero_grad()
        scaler.scale(sum(param.sum() for param in params) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.param_groups[0]["step"] == 2


def test_moments_made_by_the_trainer_take_the_groups_count(device):
    plain = fused_optim.FusedAdam(parameters(device))
    step_together(plain, steps=3)
    ours = apex.FusedAdam(clones(params_of(plain)))
    for param, entry in zip(params_of(ours), plain.state.values(), strict=True):
        ours.state[param] = {key: entry[key].clone() for key in ("exp_avg", "exp_avg_sq")}
    ours.param_groups[0]["step"] = 3
    step_together(plain, ours)
    assert_same(ours, plain)


def test_a_saved_count_is_not_rounded_to_the_default_dtype(set_default_dtype):
    optimizer = apex.FusedAdam(params := parameters())
    optimizer.param_groups[0]["step"] = 1000
    step_together(optimizer)
    del optimizer.state[params[0]]["step"]  # as in moments that the trainer has made
    set_default_dtype(torch.bfloat16)
    assert optimizer.state_dict()["state"][0]["step"].item() == 1001


@pytest.mark.cuda
def test_capturable_counts_in_a_graph():
    params = parameters("cuda")
    eager, graphed = (
        apex.FusedAdam(params, 0.25),
        apex.FusedAdam(clones(params), 0.25, capturable=True),
    )
    step_together(eager, graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    eager.param_groups[0]["lr"] = 0.5
    graphed.param_groups[0]["lr"].fill_(0.5)
    for _ in range(2):
        eager.step()
        graph.replay()
    assert_same(graphed, eager)
    assert graphed.param_groups[0]["step"].tolist() == [3]


@pytest.mark.parametrize("to_none", [False, True])
def test_zero_grad(to_none):
    optimizer = apex.FusedAdam(params := parameters(), set_grad_none=to_none)
    give_grads(params)
    optimizer.zero_grad()
    assert all(p.grad is None if to_none else not p.grad.any() for p in params)
    optimizer.zero_grad(set_to_none=True)
    assert all(p.grad is None for p in params)


def test_what_cannot_be_honoured_raises():
    optimizer = apex.FusedAdam(params := parameters())
    give_grads(params)
    before = snapshot(optimizer)
    for name in ("grads", "output_params", "scale", "grad_norms", "grad_scaler"):
        with pytest.raises(RuntimeError, match=name):
            optimizer.step(**{name: 1.0})
    assert_same(optimizer, before)
    for cls in (apex.FusedLAMB, deepspeed.FusedLamb):
        with pytest.raises(RuntimeError, match="AMSGrad"):
            cls(params, amsgrad=True)
    with pytest.raises(ValueError, match="fp32_optimizer_states"):
        deepspeed.DeepSpeedCPUAdam(parameters(dtype=torch.half), fp32_optimizer_states=False)
    with pytest.raises(NotImplementedError):
        deepspeed.DeepSpeedCPUAdam(params).rollback_subgroup(0)
    with pytest.raises(ValueError, match="nvme_offload_fraction"):
        colossalai.CPUAdam(params, nvme_offload_fraction=2)


def test_narrow_moments_and_files(tmp_path):
    narrow = deepspeed.DeepSpeedCPUAdam(
        parameters(dtype=torch.bfloat16), fp32_optimizer_states=False
    )
    filed = colossalai.HybridAdam(
        parameters(), nvme_offload_fraction=0.5, nvme_offload_dir=tmp_path
    )
    step_together(narrow, filed)
    assert narrow.memory_report()["by_key"].keys() == {
        "step",
        "random_id_philoxv1",
        "exp_avg_bf16v1",
        "exp_avg_sq_bf16v1",
    }
    assert filed.memory_report()["by_memory"]["file"] == 8 * 1136


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eps_inside_sqrt": True, "eps": 0.01, "weight_decay": 0.1, "bias_correction": False},
        {"max_coeff": 0.2, "min_coeff": 0.1},
        {"min_coeff": 5.0},
    ],
)
def test_deepspeeds_lamb(backend, options):
    params = [*parameters(backend), torch.zeros(3, device=backend)]
    optimizer = deepspeed.FusedLamb(params, 0.05, **options)
    o = {"eps": 1e-8, "weight_decay": 0, "min_coeff": 0.01, "max_coeff": 10, **options}
    states = [[p.detach().cpu().double(), 0, 0] for p in params]
    for step in (1, 2, 3):
        step_together(optimizer)
        rate = 0.05 * ((1 - 0.999**step) ** 0.5 / (1 - 0.9**step) if "eps" not in options else 1)
        for index, (p, m, v) in enumerate(states):
            g = params[index].grad.cpu().double()
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            root = (v + o["eps"]).sqrt() if "eps_inside_sqrt" in o else v.sqrt() + o["eps"]
            u = m / root + o["weight_decay"] * p
            ratio = (
                float((p.norm() / u.norm()).clamp(o["min_coeff"], o["max_coeff"])) if p.any() else 1
            )
            states[index] = [p - rate * ratio * u, m, v]
            assert optimizer.get_lamb_coeffs()[index] == pytest.approx(ratio, rel=1e-5)
            torch.testing.assert_close(params[index].detach().cpu(), states[index][0].float())
    with pytest.raises(ValueError, match="DeepSpeed's FusedLamb"):
        fused_optim.FusedLAMB(params).load_state_dict(optimizer.state_dict())


def test_deepspeeds_lamb_takes_gradients_norms_and_outputs(device):
    params = parameters(device)
    given, plain = (
        deepspeed.FusedLamb(params, max_grad_norm=2.0),
        deepspeed.FusedLamb(clones(params)),
    )
    grads = [torch.randn_like(param).half() for param in params]
    outputs = [torch.empty_like(grad) for grad in grads]
    for param, grad, clip in zip(params_of(plain), grads, (1, 2, 4), strict=True):
        param.grad = grad.float() / 4 / clip
    plain.step()
    given.step(grads=[grads], output_params=outputs, scale=4.0, grad_norms=[[1.0, 16.0, 32.0]])
    torch.testing.assert_close(snapshot(given), snapshot(plain))
    assert_same(outputs, [param.detach().half() for param in params])
    assert all(param.grad is None and param.grad_dtype == torch.float32 for param in params)


@pytest.mark.parametrize("cls", COUNTING, ids=name_of)
@pytest.mark.parametrize("saved_by", ["this release", "a format without extra keys", "0.1.0"])
def test_a_group_that_was_idle_resumes_with_its_own_counts(cls, saved_by):
    unbroken = cls([{"params": parameters()}, {"params": parameters()}])
    for _ in range(100):
        give_grads(unbroken.param_groups[0]["params"])
        unbroken.step()
    step_together(unbroken, steps=5)
    saved = through_a_file(unbroken.state_dict())
    if saved_by != "this release":
        saved["param_groups"][1].pop("idle_steps", None)
    if saved_by == "0.1.0":
        saved["param_groups"][1]["step"] = 105
    resumed = cls([{"params": clones(group["params"])} for group in unbroken.param_groups])
    resumed.load_state_dict(saved)
    step_together(unbroken, resumed)
    assert_same(resumed, unbroken)
    assert resumed.param_groups[1]["step"] == (6 if "extra keys" in saved_by else 106)


@pytest.mark.cuda
@pytest.mark.parametrize("capturable", [False, True])
def test_counts_that_graph_replays_advanced_are_resumed(capturable):
    step_together(graphed := apex.FusedAdam(parameters("cuda"), capturable=capturable))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(10):
        graph.replay()
    resumed = apex.FusedAdam(clones(params_of(graphed)), capturable=capturable)
    resumed.load_state_dict(through_a_file(graphed.state_dict()))
    assert [int(entry["step"]) for entry in resumed.state.values()] == [11] * 3
    assert resumed.param_groups[0]["step"] == 11


@pytest.mark.parametrize("scaler_class", [fused_optim.GradScaler, torch.amp.GradScaler])
@pytest.mark.parametrize(
    ("cls", "keyword"),
    [
        (colossalai.FusedAdam, "div_scale"),
        (colossalai.CPUAdam, "div_scale"),
        (deepspeed.FusedLamb, "scale"),
    ],
)
def test_a_scalers_scale_and_the_steps_own_both_apply(cls, keyword, scaler_class, device):
    scaled = cls(params := parameters(device), eps=0.1, fuse_grad_scaler=True)
    plain, scaler = cls(clones(params), eps=0.1), scaler_class(device, init_scale=16.0)
    for param in params_of(plain):
        param.grad = torch.ones_like(param)
    plain.step()
    for factor in (2.0, INF):
        scaled.zero_grad()
        scaler.scale(sum(param.sum() for param in params) * factor).backward()
        scaler.step(scaled, **{keyword: 2.0})
        scaler.update()
        assert_same(scaled, plain)
    assert scaler.get_scale() == 8


@pytest.mark.parametrize("cls", [apex.FusedSGD, colossalai.FusedSGD], ids=name_of)
def test_a_learning_rate_only_in_the_groups(cls):
    grouped = cls([{"params": (params := parameters()), "lr": 0.1}], momentum=0.5)
    step_together(grouped, plain := cls(clones(params), 0.1, 0.5), steps=2)
    assert_same(grouped, plain)
    with pytest.raises(ValueError, match="required optimization parameter lr"):
        cls(parameters())


def test_colossalais_loaders_give_what_its_builders_do():
    assert colossalai.FusedOptimizerLoader().load() is colossalai.FusedOptimBuilder().load()
    assert colossalai.CPUAdamLoader().load(ext_name=None) == colossalai.CPUAdamBuilder().load()
