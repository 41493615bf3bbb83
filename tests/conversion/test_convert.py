"""`convert`, beside the optimizers that it takes."""

import collections
import copy
import functools
import gc
import importlib
import pickle
import weakref

import pytest
import torch

import fused_optim
from fused_optim import FusedAdamW, FusedSGD, convert
from fused_optim._optimizers.base import core_of
from harness import (
    assert_same,
    clones,
    parameters,
    params_of,
    snapshot,
    step_together,
    through_a_file,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SHAPES = ((64, 128), (16, 8))
BNB, AO = "bitsandbytes.optim.", "torchao.optim."
COMPILED = functools.partial(pytest.param, marks=pytest.mark.compiler)
# Each row is a class's path, its options, and the gap allowed, as a share of the way moved.
EXACT, NARROW, NARROWEST, ITERATED = 1e-4, 0.1, 0.5, 0.05
PEERS = [
    ("torch.optim.Adam", {"amsgrad": True, "betas": (0.5, 0.75), "maximize": True}, EXACT),
    ("torch.optim.Adam", {"decoupled_weight_decay": True}, EXACT),
    ("torch.optim.AdamW", {"fused": True}, EXACT),
    ("torch.optim.SGD", {"momentum": 0.5, "nesterov": True}, EXACT),
    ("torch.optim.SGD", {"momentum": 0.5, "dampening": 0.25}, EXACT),
    ("torch.optim.Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 2.0}, EXACT),
    ("torch.optim.Adafactor", {"d": 1.5}, EXACT),
    ("torch.optim.Muon", {"adjust_lr_fn": "match_rms_adamw"}, ITERATED),
    (
        "transformers.Adafactor",
        {
            "relative_step": False,
            "scale_parameter": False,
            "clip_threshold": 1.5,
            "decay_rate": -0.5,
        },
        EXACT,
    ),
    *((BNB + name, {}, EXACT) for name in ("Adam", "AdamW32bit", "PagedLion", "Adagrad")),
    *((BNB + name, {}, NARROW) for name in ("Adam8bit", "PagedAdamW8bit", "Adagrad8bit")),
    (BNB + "Lion8bit", {}, 0.25),
    (BNB + "SGD", {"momentum": 0.5, "dampening": 0.5}, EXACT),
    (BNB + "SGD8bit", {"momentum": 0.5}, NARROW),
    COMPILED(BNB + "AdEMAMix", {"t_alpha": 5, "alpha": 2.0}, EXACT),
    COMPILED(BNB + "AdEMAMix8bit", {}, NARROW),
    *((AO + name, {}, NARROW) for name in ("Adam8bit", "AdamW8bit", "AdamWFp8")),
    *((AO + name, {}, NARROWEST) for name in ("Adam4bit", "AdamW4bit")),
    (AO + "_AdamW", {"amsgrad": True}, EXACT),
    COMPILED("optimi.StableAdamW", {"betas": (0.5, 0.75)}, EXACT),
]


def class_at(path):
    pytest.importorskip(path.partition(".")[0])
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def made(cls, params, **options):
    groups = [{"params": params[:1], "tag": "first"}, {"params": params[1:], "weight_decay": 0.0}]
    return cls(groups, **{"lr": 0.01, "weight_decay": 0.5, **options})


def assert_near(ours, theirs, start, share):
    for own, other, origin in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert (own - other).norm() <= share * (other - origin).norm()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", ["fresh", "trained", "checkpoint"])
@pytest.mark.parametrize(("path", "options", "share"), PEERS)
@torch.compiler.set_stance("force_eager")
def test_it_goes_on_as_the_original_would(path, options, share, start):
    params = parameters(shapes=SHAPES)
    theirs, given = (made(class_at(path), each, **options) for each in (params, clones(params)))
    step_together(theirs, given, steps=0 if start == "fresh" else 3)
    if start == "checkpoint":
        ours = convert(made(class_at(path), params_of(given), **options))
        ours.load_state_dict(through_a_file(given.state_dict()))
    else:
        ours = convert(given)
    origin = clones(params)
    step_together(theirs, ours, steps=3)
    assert_near(ours, theirs, origin, share)
    assert ours.param_groups[0]["tag"] == "first"
    is_narrow = any(key.endswith("q8v1") for key in ours.memory_report()["by_key"])
    assert is_narrow == ("8" in path)
    assert (core_of(ours).placement.offload is not None) == ("Paged" in path)
    assert_same(pickle.loads(pickle.dumps(ours)), ours)


def as_the_peer(module, name, defaults, **attributes):
    """Those projects' constructors compile kernels, so this sets what they set, and no more."""

    def init(self, params):
        torch.optim.Optimizer.__init__(self, params, {"lr": 0.01, "weight_decay": 0.5, **defaults})
        vars(self).update(attributes)

    return type(name, (torch.optim.Optimizer,), {"__module__": module, "__init__": init})


_ADAM = {"betas": (0.5, 0.75), "eps": 1e-3, "bias_correction": False}
_LAMB = {**_ADAM, "max_grad_norm": 0.5}
_SGD = {"momentum": 0.5, "dampening": 0, "nesterov": True}
_COEFFICIENTS = {"max_coeff": 0.5, "min_coeff": 0.25}


@pytest.mark.parametrize(
    ("path", "defaults", "attributes", "keywords"),
    [
        ("apex.FusedAdam", _ADAM, {"adam_w_mode": 0, "set_grad_none": False}, None),
        ("apex.FusedLAMB", _LAMB, {"adam_w_mode": 0, "use_nvlamb": True}, None),
        ("apex.FusedSGD", _SGD, {"wd_after_momentum": True}, None),
        ("apex.FusedAdagrad", {"eps": 0.5}, {"adagrad_w_mode": 1}, None),
        ("deepspeed.FusedAdam", _ADAM, {"adam_w_mode": 0}, None),
        ("deepspeed.DeepSpeedCPUAdam", _ADAM, {"adam_w_mode": False}, {"adamw_mode": False}),
        ("deepspeed.FusedLamb", _LAMB | _COEFFICIENTS, {"eps_mode": 0}, {"eps_inside_sqrt": True}),
        ("deepspeed.FusedLion", {"betas": (0.5, 0.75)}, {}, None),
        ("deepspeed.DeepSpeedCPULion", {"betas": (0.5, 0.75)}, {}, None),
        ("deepspeed.DeepSpeedCPUAdagrad", {"eps": 0.5, "amsgrad": False}, {}, None),
    ],
)
def test_apex_and_deepspeed_get_the_compat_classes(path, defaults, attributes, keywords):
    package, name = path.split(".")
    module = "apex.optimizers.fused" if package == "apex" else "deepspeed.ops.kind.fused"
    cls = getattr(importlib.import_module(f"fused_optim.compat.{package}"), name)
    params = parameters(dtype=torch.bfloat16, shapes=SHAPES)
    ours = convert(as_the_peer(module, name, defaults, **attributes)(clones(params)))
    options = {**defaults, **(attributes if keywords is None else keywords)}
    expected = cls(params, lr=0.01, weight_decay=0.5, master_weights=True, **options)
    step_together(ours, expected, steps=3)
    assert type(ours) is cls
    assert_same(ours, expected)


def test_apexs_count_and_masters_are_kept():
    [param] = parameters(dtype=torch.float16, shapes=[(8,)])
    masters = [{"params": [master := param.detach().float() * (1 + 2**-13)]}]
    cls = as_the_peer("apex.optimizers.fused", "FusedAdam", _ADAM, param_groups_master=masters)
    theirs = cls([param])
    theirs.param_groups[0]["step"] = 7
    theirs.state[param] = {"exp_avg": torch.ones(8), "exp_avg_sq": torch.ones(8)}
    ours = convert(theirs)
    assert torch.equal(ours.master_weight(param), master)
    step_together(ours)
    assert ours.state[param]["step"] == ours.param_groups[0]["step"] == 8


@pytest.mark.parametrize("scheduler", ["ExponentialLR", "OneCycleLR", "ReduceLROnPlateau"])
def test_a_scheduler_of_the_original_goes_on_working(scheduler):
    def run(finish):
        torch.manual_seed(0)
        original = made(torch.optim.AdamW, parameters(shapes=SHAPES))
        arguments = {"ExponentialLR": [0.5], "OneCycleLR": [0.1, 6], "Reduce": ["min", 0.5, 0]}
        cls = getattr(torch.optim.lr_scheduler, scheduler)
        schedule = cls(original, *arguments.get(scheduler, arguments["Reduce"]))
        optimizer = finish(original)
        for step in range(4):
            step_together(original if step == 3 else optimizer)
            schedule.step(*[1.0] * scheduler.startswith("Reduce"))
            optimizer.load_state_dict(optimizer.state_dict())
        return params_of(optimizer), [group["lr"] for group in optimizer.param_groups]

    torch.testing.assert_close(run(convert), run(lambda optimizer: optimizer))


@pytest.mark.parametrize("gradient", [1.0, float("inf")])
def test_a_scaler_may_step_the_original(device, gradient):
    weight, scaler = torch.ones(2, device=device, requires_grad=True), torch.amp.GradScaler(device)
    convert(original := torch.optim.SGD([weight], 0.25, fused=True))
    scaler.scale(gradient * weight.sum()).backward()
    scaler.step(original)
    assert weight.tolist() == [0.75 if gradient == 1 else 1.0] * 2


@pytest.mark.parametrize(
    ("own", "options", "message"),
    [
        ([{"lr": 0.5}, {"lr": 0.25}, {"lr": 0.25}], {"lr": 1.0}, "each group has its own `lr`"),
        ([{}, {}, {"bias_correction": False}], {}, "group 2 has bias_correction=False, which its"),
        ([{"max_grad_norm": 1.0}] * 3, {}, "max_grad_norm=1.0, which its optimizer ignores"),
    ],
)
def test_groups_that_would_be_misread(own, options, message):
    groups = [{"params": [param], **each} for param, each in zip(parameters(), own, strict=True)]
    with pytest.raises(ValueError, match=message):
        convert(torch.optim.AdamW(groups), **options)


def test_the_state_is_taken_over_and_not_held_twice(device):
    step_together(theirs := torch.optim.AdamW(params := parameters(device, shapes=SHAPES)))
    mean = theirs.state[params[0]]["exp_avg"]
    assert convert(theirs).state[params[0]]["exp_avg"] is mean

    step_together(theirs := torch.optim.AdamW(params))
    schedule = torch.optim.lr_scheduler.ConstantLR(theirs)
    mean = weakref.ref(theirs.state[params[0]]["exp_avg"])
    assert convert(theirs, state_dtype="int8").state is schedule.optimizer.state
    assert mean() is None


def test_a_converted_optimizer_is_freed_at_once():
    gc.disable()
    try:
        reference = weakref.ref(convert(torch.optim.AdamW(parameters())))
        assert reference() is None
    finally:
        gc.enable()


def test_groups_and_hooks_stay_the_same_objects():
    step_together(theirs := made(torch.optim.AdamW, parameters(shapes=SHAPES)))
    group, calls = theirs.param_groups[0], []
    group["module"] = module = torch.nn.Identity()
    handle = theirs.register_step_post_hook(lambda optimizer, *_: calls.append(optimizer))
    step_together(ours := convert(theirs))
    handle.remove()
    step_together(ours)
    assert calls == [ours]
    assert ours.param_groups[0] is group
    assert group["module"] is module


@pytest.mark.parametrize("cls", [torch.optim.SGD, FusedSGD])
def test_an_option_overrules_the_usual_value_and_no_other(cls):
    own = [{"weight_decay": 0.0}, {"weight_decay": 0.125, "lr": 0.25}, {"weight_decay": 0.125}]
    groups = [{"params": [param], **each} for param, each in zip(parameters(), own, strict=True)]
    ours = convert(cls(groups, 0.5), lr=1.0, weight_decay=0.75, ema_decay=0.5, max_grad_norm=2)
    assert [(g["lr"], g["weight_decay"], g["ema_decay"]) for g in ours.param_groups] == [
        (1.0, 0.0, 0.5),
        (0.25, 0.75, 0.5),
        (1.0, 0.75, 0.5),
    ]
    assert ours.max_grad_norm == 2


def test_another_spelling_of_an_option_overrules_too():
    ours = convert(torch.optim.Adam(parameters()), adamw_mode=True)
    assert ours.param_groups[0]["decoupled_weight_decay"] is True
    ours = convert(torch.optim.Adafactor(parameters()), clip_threshold=2.0)
    assert ours.param_groups[0]["d"] == 2
    ours.param_groups[0]["decay_rate"] = -0.5
    step_together(ours)
    assert ours.param_groups[0]["beta2_decay"] == -0.5


def test_ours_takes_options_in_place(offloading):
    params = parameters(offloading, shapes=SHAPES)
    ours, expected = FusedAdamW(params), FusedAdamW(clones(params))
    step_together(ours, expected)
    assert convert(ours, offload="gradients", state_dtype="INT8") is ours
    expected.param_groups[0]["state_dtype"] = torch.int8
    step_together(ours, expected)
    assert_same(ours, expected)
    assert ours.memory_report()["by_device"].keys() == {"cpu"}


@pytest.mark.parametrize("cls", [torch.optim.AdamW, FusedAdamW])
@pytest.mark.parametrize(
    ("options", "error"),
    [({"state_dtype": "int3"}, ValueError), ({"typo": 1}, TypeError), ({"lr": -1}, ValueError)],
)
def test_a_refusal_changes_nothing(cls, options, error):
    step_together(given := cls(parameters()))
    twin = copy.deepcopy(given)
    with pytest.raises(error, match=next(iter(options)).replace("lr", "l(r|earning)")):
        convert(given, max_grad_norm=1e-3, **options)
    step_together(given, twin)
    assert_same(snapshot(given), snapshot(twin))


class OnlyDefaults(torch.optim.AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.25)


@pytest.mark.parametrize("name", ["step", "zero_grad", "_init_group", "state_dict"])
@pytest.mark.parametrize("on_instance", [False, True])
def test_a_changed_method_is_refused(name, on_instance):
    assert convert(OnlyDefaults(parameters())).defaults["lr"] == 0.25

    @functools.wraps(getattr(torch.optim.AdamW, name))
    def changed(*args, **kwargs):
        raise AssertionError

    given = type("Changed", (OnlyDefaults,), {} if on_instance else {name: changed})(parameters())
    vars(given).update({name: changed} if on_instance else {})
    with pytest.raises(TypeError, match=f"this Changed has its own `{name}`"):
        convert(given)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("torch.optim.RAdam", {}, "no equivalent of torch.optim.radam.RAdam. The manual"),
        ("torch.optim.Adam", {"differentiable": True}, "does not support `differentiable`"),
        (BNB + "LAMB", {}, "no equivalent"),
        (BNB + "RMSprop8bit", {}, "no equivalent"),
        ("transformers.Adafactor", {}, "cannot follow relative_step=True"),
        ("optimi.StableAdamW", {"lr": 0.1, "decouple_lr": True}, "cannot follow decouple_lr"),
    ],
)
def test_what_we_cannot_follow(path, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        convert(class_at(path)(parameters(), **options))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_an_override_of_bitsandbytes_manager_is_refused(monkeypatch):
    theirs = class_at(BNB + "AdamW8bit")(params := parameters())
    monkeypatch.setitem(theirs.mng.pid2config, id(params[0]), {"lr": 0.5})
    with pytest.raises(ValueError, match=r"its own lr=0\.5"):
        convert(theirs)


def test_a_subclass_with_modes_is_refused():
    with pytest.raises(TypeError, match="its own `eval`"):
        convert(type("Averaging", (OnlyDefaults,), {"eval": print})(parameters()))


def test_what_is_no_optimizer_is_named():
    with pytest.raises(TypeError, match="not the class AdamW"):
        convert(torch.optim.AdamW)
    wrapper = torch.optim.Optimizer(parameters(), {})
    wrapper.inner = torch.optim.SGD(parameters())
    with pytest.raises(TypeError, match="wraps another optimizer"):
        convert(wrapper)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_adafactor_itself_loads_the_checkpoint_of_transformers():
    form, params = {"relative_step": False, "scale_parameter": False}, parameters()
    step_together(theirs := class_at("transformers.Adafactor")(params, 0.01, **form), steps=2)
    ours = fused_optim.FusedAdafactor(clones(params))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    step_together(theirs, ours)
    torch.testing.assert_close(params_of(ours), params)


def pushed_sgd(**options):
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.tensor([100.0])
    return weight, torch.optim.SGD([weight], lr=1.0, **options)


def test_a_step_that_was_kept_from_before_raises():
    weight, old = pushed_sgd()
    step, seen = old.step, []
    new = convert(old, max_grad_norm=1.0)
    with pytest.raises(RuntimeError, match="has kept its `step`"):
        step()
    old.register_step_pre_hook(lambda optimizer, *_: seen.append(optimizer))
    old.step()
    assert seen == [new]
    assert weight.item() == pytest.approx(-1)


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda old: pickle.loads(pickle.dumps(old))])
def test_a_copy_of_the_original_has_the_options(twin_of):
    weight, old = pushed_sgd()
    new = convert(old, max_grad_norm=1.0)
    twin, twin_of_new = twin_of([old, new])
    [own] = params_of(twin)
    own.grad = weight.grad
    twin.step()
    assert twin is twin_of_new
    assert (own.item(), weight.item()) == pytest.approx((-1, 0))


@pytest.mark.parametrize("stepped", [0, 1])
@pytest.mark.parametrize("assigned", [0, 1])
def test_tables_that_are_assigned_to_either_object_reach_both(assigned, stepped):
    weight, old = pushed_sgd(momentum=0.5)
    old.step()
    both = old, convert(old)
    both[assigned].param_groups = [{**old.param_groups[0], "lr": 0.25}]
    both[assigned].state = collections.defaultdict(dict)
    both[stepped].step()
    assert weight.item() == -125
    assert both[0].param_groups is both[1].param_groups
    assert both[0].state is both[1].state


def test_the_state_stays_the_same_object():
    weight, old = pushed_sgd(momentum=0.5)
    old.step()
    state, new = old.state, convert(old)
    state.clear()
    new.step()
    assert weight.item() == -200


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize(
    ("path", "options", "keys"),
    [
        COMPILED("optimi.StableAdamW", {}, {"beta1": 0.25}),
        COMPILED("optimi.StableAdamW", {}, {"beta2": 0.25}),
        (BNB + "SGD", {"momentum": 0.9}, {"betas": (0.25, 0)}),
    ],
)
def test_the_originals_keys_are_followed_afterwards(path, options, keys, is_added):
    start = clones(params := parameters(shapes=SHAPES))
    sets = params, clones(params)
    theirs, given = (class_at(path)(each[:1], lr=0.01, **options) for each in sets)
    for optimizer, each in zip((theirs, ours := convert(given)), sets, strict=True):
        optimizer.add_param_group({"params": each[1:], **(keys if is_added else {})})
        optimizer.param_groups[0].update({} if is_added else keys)
    step_together(theirs, ours, steps=4)
    assert_near(ours, theirs, start, EXACT)


@pytest.mark.compiler
def test_an_originals_key_that_we_cannot_follow_raises_afterwards():
    ours = convert(class_at("optimi.StableAdamW")(parameters(), lr=0.01))
    with pytest.raises(ValueError, match="decouple_lr=True"):
        ours.add_param_group({"params": parameters(), "decouple_lr": True})
    ours.param_groups[0]["decouple_lr"] = True
    with pytest.raises(ValueError, match="decouple_lr=True"):
        step_together(ours)


@pytest.mark.filterwarnings("ignore")
@torch.compiler.set_stance("force_eager")
def test_torchaos_state_says_how_to_load_it():
    step_together(theirs := class_at(AO + "AdamW4bit")(params := parameters(shapes=SHAPES)))
    with pytest.raises(TypeError, match=r"OptimState4bit.*fused_optim\.convert"):
        FusedAdamW(params).load_state_dict(theirs.state_dict())
