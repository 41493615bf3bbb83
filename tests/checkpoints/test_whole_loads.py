"""A load restores all that was saved, for the right parameters, or raises."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import fused_optim
from checkpoints import earlier_defaults
from checkpoints.sharded import train
from fused_optim import FusedAdafactor, FusedAdagrad, FusedAdamW, FusedLAMB, FusedLion, FusedSGD
from fused_optim._optimizers.base import core_of
from fused_optim.compat import apex
from fused_optim.distributed import load_optimizer
from harness import assert_same, clones, parameters, params_of, snapshot, step_together

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
each_layout = pytest.mark.parametrize(
    "layout",
    [StateDictOptions(), StateDictOptions(flatten_optimizer_state_dict=True)],
    ids=["nested", "flattened"],
)


def network(dtype=torch.float32):
    """Its layers have the same shapes, so that a mix-up raises no error by itself."""
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(dtype)


def save(model, optimizer, folder, layout=None):
    contents = {"optimizer": get_optimizer_state_dict(model, optimizer, options=layout)}
    dcp.save(contents, checkpoint_id=folder)


def load_with_torch(model, optimizer, folder, layout=None):
    contents = {"optimizer": get_optimizer_state_dict(model, optimizer, options=layout)}
    dcp.load(contents, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, contents["optimizer"], options=layout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        FusedAdamW,
        FusedLAMB,
        apex.FusedAdam,
        functools.partial(FusedSGD, momentum=0.9, dampening=0.5),
    ],
)
def test_the_step_with_which_torch_makes_the_state_does_not_count(make, dtype):
    model, pretrained = network(dtype), network(dtype)
    asked, fresh = (make(each.parameters(), ema_decay=0.9) for each in (model, pretrained))
    assert get_optimizer_state_dict(model, asked)["state"].keys() == model.state_dict().keys()
    model.load_state_dict(pretrained.state_dict())
    step_together(asked, fresh, steps=2)
    assert_same(asked, fresh)


@each_layout
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (FusedAdafactor, {"scale_parameter": False, "relative_step": False}),
        (FusedAdamW, {"bias_correction": False}),
        (functools.partial(FusedAdamW, state_dtype="bfloat16"), {"seed": 7}),
        (functools.partial(FusedSGD, momentum=0.5, weight_decay=0.5), {"wd_after_momentum": True}),
        (FusedLAMB, {"use_nvlamb": True, "weight_decay": 0.0}),
        (FusedLion, {"maximize": True}),
    ],
)
def test_torchs_loader_restores_an_option_that_the_optimizer_lacks(cls, options, layout, tmp_path):
    step_together(saver := cls((model := network()).parameters(), **options), steps=2)
    save(model, saver, tmp_path, layout)
    loader = cls((twin := copy.deepcopy(model)).parameters())
    load_with_torch(twin, loader, tmp_path, layout)
    step_together(saver, loader, steps=2)
    assert_same(loader, saver)
    assert loader.param_groups[0]["foreach"] is None


@each_layout
@pytest.mark.parametrize("last_decay", [0.9, None])
def test_torchs_loader_cannot_leave_the_averages_behind(last_decay, layout, tmp_path):
    saver = FusedAdamW((model := network()).parameters())
    for decay in (None, 0.9, last_decay):
        saver.param_groups[0]["ema_decay"] = decay
        step_together(saver)
    save(model, saver, tmp_path, layout)
    loader = FusedAdamW((twin := copy.deepcopy(model)).parameters())
    with pytest.raises(ValueError, match=r"averaged weights.*load_optimizer"):
        load_with_torch(twin, loader, tmp_path, layout)
    load_optimizer(twin, loader, tmp_path)
    step_together(saver, loader)
    assert_same(loader, saver)


@each_layout
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (torch.optim.AdamW, FusedAdamW),
        (torch.optim.Adagrad, FusedAdagrad),
        (torch.optim.Adafactor, FusedAdafactor),
    ],
)
def test_torchs_own_folders_load_with_torchs_loader(theirs, ours, layout, tmp_path):
    step_together(saver := theirs((model := network()).parameters(), lr=0.02), steps=2)
    save(model, saver, tmp_path, layout)
    loader = ours((twin := copy.deepcopy(model)).parameters())
    load_with_torch(twin, loader, tmp_path, layout)
    step_together(saver, loader)
    torch.testing.assert_close(params_of(loader), params_of(saver))


@pytest.mark.parametrize(
    ("cls", "option"), [(FusedAdamW, {"amsgrad": True}), (FusedSGD, {"momentum": 0.9})]
)
def test_nor_can_it_leave_the_buffer_of_an_option_behind(cls, option, tmp_path):
    step_together(saver := cls((model := network()).parameters(), **option))
    save(model, saver, tmp_path)
    model.zero_grad()
    with pytest.raises(ValueError, match=r"has been left behind.*load_optimizer"):
        load_with_torch(model, loader := cls(model.parameters()), tmp_path)
    load_optimizer(model, loader, tmp_path)
    assert_same(loader, saver)


def test_nor_can_it_give_lion_the_moments_of_adam(tmp_path):
    step_together(saver := FusedAdamW((model := network()).parameters()))
    save(model, saver, tmp_path)
    with pytest.raises(dcp.CheckpointException, match="is_lion"):
        load_with_torch(model, FusedLion(model.parameters()), tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("ours", "theirs"), [(FusedAdamW, torch.optim.AdamW), (FusedAdafactor, torch.optim.Adafactor)]
)
def test_a_default_run_goes_to_torch_and_comes_back(ours, theirs, dtype):
    step_together(first := ours(params := parameters(dtype=dtype)))
    (second := theirs(params)).load_state_dict(first.state_dict())
    (third := ours(params)).load_state_dict(second.state_dict())
    for param in params:
        assert_same(third.master_weight(param), param.detach().float())
        state = third.state_of(param)
        assert_same(state, {key: second.state[param][key].float() for key in state})
    step_together(third)
    assert third.state[params[0]].keys() == first.state[params[0]].keys()


def test_torch_takes_a_state_dict_that_has_notes():
    step_together(ours := FusedAdamW(params := parameters(), ema_decay=0.9, seed=3))
    for saved in (ours.state_dict(), ours.torch_state_dict()):
        (theirs := torch.optim.AdamW(clones(params))).load_state_dict(copy.deepcopy(saved))
        step_together(twin := copy.deepcopy(ours), theirs)
        torch.testing.assert_close(params_of(theirs), params_of(twin))
    assert saved["param_groups"][0]["foreach"] is None


def test_notes_of_a_later_release_are_refused():
    saved = (optimizer := FusedAdamW(parameters())).state_dict()
    saved["param_groups"][0]["foreach"] = "fused_optim_v2 {}"
    with pytest.raises(ValueError, match="upgrade fused-optim"):
        optimizer.load_state_dict(saved)


def test_half_a_step_is_still_known_for_one_after_a_load():
    step_together(saver := FusedAdamW(params := parameters()))
    core_of(saver).status.mark_unfinished("an error stopped the last step midway")
    with pytest.warns(UserWarning, match="not whole"):
        saved = saver.state_dict()
    (loader := FusedAdamW(params)).load_state_dict(saved)
    with pytest.raises(RuntimeError, match="saved after an error stopped the last step"):
        loader.step()
    loader.step()


def by_state_dict(model, saver, twin, loader, folder):
    loader.load_state_dict(copy.deepcopy(saver.state_dict()))


def by_a_folder_of_the_state_dict(model, saver, twin, loader, folder):
    dcp.save({"optimizer": saver.state_dict()}, checkpoint_id=folder)
    load_optimizer(twin, loader, folder)


def by_load_optimizer(model, saver, twin, loader, folder):
    save(model, saver, folder)
    load_optimizer(twin, loader, folder)


def by_torchs_loader(model, saver, twin, loader, folder):
    save(model, saver, folder)
    load_with_torch(twin, loader, folder)


@pytest.mark.parametrize("prefix", ["", "module._orig_mod"])
@pytest.mark.parametrize(
    "carry", [by_state_dict, by_a_folder_of_the_state_dict, by_load_optimizer, by_torchs_loader]
)
def test_parameters_in_another_order_are_matched_by_name(carry, prefix, tmp_path):
    step_together(saver := FusedAdamW((model := network()).named_parameters(prefix)), steps=2)
    named = list((twin := copy.deepcopy(model)).named_parameters())
    carry(model, saver, twin, loader := FusedAdamW(named[2:] + named[:2]), tmp_path)
    assert_same(
        *([o.state[p] for p in m.parameters()] for m, o in [(twin, loader), (model, saver)])
    )
    assert loader.param_groups[0]["param_names"] == ["1.weight", "1.bias", "0.weight", "0.bias"]


@pytest.mark.parametrize("carry", [by_state_dict, by_a_folder_of_the_state_dict])
def test_a_parameter_that_has_changed_its_group_is_refused(carry, tmp_path):
    model = network()
    groups = [{"params": list(model[at].named_parameters(str(at)))} for at in (0, 1)]
    saver, loader = (FusedAdamW(map(dict, each)) for each in (groups, groups[::-1]))
    step_together(saver)
    with pytest.raises(ValueError, match=r"'1\.(weight|bias)'"):
        carry(model, saver, model, loader, tmp_path)
    assert not loader.state


def test_a_model_that_has_been_renamed_is_matched_by_position():
    step_together(saver := FusedAdamW((model := network()).named_parameters("old")))
    loader = FusedAdamW(model.named_parameters("new"))
    loader.load_state_dict(saver.state_dict())
    assert_same(loader, saver)


@pytest.mark.compiler
@pytest.mark.parametrize("carry", [by_state_dict, by_load_optimizer, by_torchs_loader])
def test_a_rule_refuses_the_checkpoint_of_another_with_the_same_keys(carry, tmp_path):
    saver = fused_optim.extras.CautiousAdamW((model := network()).parameters())
    step_together(saver)
    with pytest.raises(ValueError, match="from the rule CautiousAdamW"):
        carry(model, saver, model, fused_optim.extras.StableAdamW(model.parameters()), tmp_path)
    (adamw := FusedAdamW(model.parameters())).init_state()
    with pytest.raises(ValueError, match="delete 'rule_name'"):
        adamw.load_state_dict(saved := saver.state_dict())
    del saved["param_groups"][0]["rule_name"]
    adamw.load_state_dict(saved)
    assert_same(adamw, saver)


@pytest.mark.parametrize(("key", "off"), [("caution", False), ("correct_bias", True)])
def test_a_peers_option_that_changes_the_update_is_refused(key, off):
    saved = (optimizer := FusedAdamW(parameters())).state_dict()
    saved["param_groups"][0][key] = not off
    with pytest.raises(ValueError, match=f"{key}={not off}"):
        optimizer.load_state_dict(saved)
    saved["param_groups"][0][key] = off
    optimizer.load_state_dict(saved)


def released(name):
    return torch.load(earlier_defaults.FOLDER / f"{name}.pt", weights_only=True)


def open_the_state_dict(name, **options):
    (model := earlier_defaults.untrained()).load_state_dict(released(name)["model"])
    optimizer = earlier_defaults.RECIPES[name](model, **options)
    optimizer.load_state_dict(released(name)["state dict"])
    return model, optimizer


def open_the_folder(name, load=load_optimizer, **options):
    (model := earlier_defaults.untrained()).load_state_dict(released(name)["model"])
    optimizer = earlier_defaults.RECIPES[name](model, **options)
    load(model, optimizer, earlier_defaults.FOLDER / name)
    return model, optimizer


def open_the_pickle(name, **options):
    model, optimizer = pickle.loads(released(name)["pickle"])
    optimizer.param_groups[0].update(options)
    return model, optimizer


RULE = pytest.param("stable-adamw", marks=pytest.mark.compiler)


@pytest.mark.parametrize("opened", [open_the_state_dict, open_the_folder, open_the_pickle])
@pytest.mark.parametrize("name", ["adamw", "adafactor", "offloaded-adafactor", "lion", RULE])
def test_what_was_stored_under_the_earlier_defaults_opens_whole(name, opened):
    model, optimizer = opened(name)
    assert_same(optimizer.torch_state_dict()["state"], released(name)["plain state"])
    assert_same([optimizer.master_weight(p) for p in model.parameters()], released(name)["masters"])
    train(model, optimizer, [earlier_defaults.SAVED_STEPS])
    if name == "offloaded-adafactor":  # it had masters, and keeps them
        assert_same(model.state_dict(), released(name)["next model"])
    else:  # only the last rounding may differ, and Adafactor's eps
        torch.testing.assert_close(
            model.state_dict(), released(name)["next model"], rtol=2**-7, atol=2**-12
        )


@pytest.mark.parametrize(
    "opened",
    [
        open_the_state_dict,
        open_the_pickle,
        functools.partial(open_the_folder, load=load_with_torch),
    ],
)
def test_without_masters_such_a_run_goes_on_as_it_would_have(opened):
    model, optimizer = opened("adamw", master_weights=False)
    train(model, optimizer, [earlier_defaults.SAVED_STEPS])
    assert_same(model.state_dict(), released("adamw")["next model"])


def test_a_stored_average_that_had_not_started_starts_from_the_weights():
    loaded = FusedSGD([torch.full((3,), 8.0, requires_grad=True)], ema_decay=0.5)
    loaded.load_state_dict(released("unstarted-average")["state dict"])
    for optimizer in (loaded, pickle.loads(released("unstarted-average")["pickle"])):
        [weight] = params_of(optimizer)
        assert optimizer.ema_weight(weight).tolist() == [8.0] * 3
        weight.grad = torch.full((3,), 2.0)
        optimizer.step()
        assert optimizer.ema_weight(weight).tolist() == [7.0] * 3


@pytest.fixture
def capture(device):
    """Gives a function that replays a step. On the CPU it stands in for a graph."""

    def on_the_gpu(optimizer):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        return graph.replay

    def on_the_cpu(optimizer):
        holder = copy.copy(optimizer)
        holder.state = {param: dict(entry) for param, entry in optimizer.state.items()}
        holder.param_groups = [dict(group) for group in optimizer.param_groups]
        core_of(optimizer).status.is_captured = True
        return holder.step

    return on_the_gpu if device == "cuda" else on_the_cpu


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8", "ema_decay": 0.5}], ids=str)
def test_a_graph_follows_a_load_that_rolls_the_run_back(device, capture, options, steps_before):
    params = parameters(device, torch.bfloat16, [(65, 67), (5,)])
    graphed = FusedAdamW(params, lr=torch.tensor(0.25, device=device), **options)
    step_together(graphed, steps=steps_before)
    eager, saved = copy.deepcopy((graphed, graphed.state_dict()))
    step_together(graphed)
    replay = capture(graphed)
    graphed.param_groups[0]["lr"].fill_(0.5)
    replay()

    graphed.load_state_dict(saved)
    for param, earlier in zip(params, params_of(eager), strict=True):
        param.data.copy_(earlier)
        earlier.grad = param.grad
    for _ in range(2):
        replay()
        eager.step()
        for each in (graphed, eager):
            each.param_groups[0]["lr"].fill_(0.125)
    assert_same(graphed, eager)


@pytest.mark.parametrize("options", [{"amsgrad": True}, {"lr": 0.5}, {"ema_decay": 0.5}], ids=str)
def test_a_load_that_a_graph_could_not_follow_raises_once(device, capture, options):
    graphed, other = FusedAdamW(params := parameters(device)), FusedAdamW(clones(params), **options)
    step_together(graphed, other)
    capture(graphed)()
    before = snapshot(graphed)
    with pytest.raises(RuntimeError, match="capture a new graph"):
        graphed.load_state_dict(other.state_dict())
    assert_same(graphed, before)
    graphed.load_state_dict(other.state_dict())
    assert_same(snapshot(graphed)["state"], snapshot(other)["state"])


def test_without_a_graph_a_load_leaves_an_earlier_state_dict_alone():
    step_together(optimizer := FusedAdamW(params := parameters()))
    step_together(other := FusedAdamW(clones(params)))
    kept, before = optimizer.state_dict(), copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(other.state_dict())
    assert_same(kept["state"], before["state"])
