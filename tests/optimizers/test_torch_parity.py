"""Against torch.optim itself, on the configurations that PyTorch tests it with."""

import copy
import functools
import inspect
import warnings

import pytest
import torch
from torch.optim import lr_scheduler

from fused_optim import (
    CPUAdamW,
    FusedAdafactor,
    FusedAdagrad,
    FusedAdam,
    FusedAdamW,
    FusedMuon,
    FusedSGD,
)
from harness import MOMENTUM, Trial, assert_same, clones, parameters, step_together

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_optimizers import optim_db

OURS = {
    torch.optim.Adam: functools.partial(FusedAdam, decoupled_weight_decay=False),
    torch.optim.AdamW: FusedAdamW,
    torch.optim.SGD: FusedSGD,
}
each_info = pytest.mark.parametrize(
    "info", [info for info in optim_db if info.optim_cls in OURS], ids=lambda info: info.name
)


def assert_alike(ours, theirs):
    for mine, other in zip(*(o.param_groups[0]["params"] for o in (ours, theirs)), strict=True):
        torch.testing.assert_close(mine, other)
        for key, value in theirs.state[other].items():
            if key != "step" or not isinstance(theirs, torch.optim.SGD):
                torch.testing.assert_close(ours.state[mine][key], value, check_device=False)


@each_info
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable=True")
def test_torchs_configurations(info, device, dtype):
    configurations = info.optim_inputs_func(device=device, dtype=dtype)
    assert len(configurations) >= 5
    for configuration in configurations:
        params = parameters(device, dtype)
        ours = OURS[info.optim_cls](params, **copy.deepcopy(configuration.kwargs))
        theirs = info.optim_cls(clones(params), **copy.deepcopy(configuration.kwargs))
        step_together(ours, theirs, steps=7)
        assert_alike(ours, theirs)


OTHERS = {"Adagrad": FusedAdagrad, "Adafactor": FusedAdafactor, "Muon": FusedMuon}


@pytest.mark.cublas
@pytest.mark.parametrize("info", [i for i in optim_db if i.name in OTHERS], ids=lambda i: i.name)
def test_torchs_configurations_of_its_other_optimizers(info, device):
    for configuration in info.optim_inputs_func(device=device, dtype=torch.float32):
        start = parameters(device, shapes=[(24, 40), (40, 24)])
        ours = OTHERS[info.name](params := clones(start), **copy.deepcopy(configuration.kwargs))
        theirs = info.optim_cls(others := clones(start), **copy.deepcopy(configuration.kwargs))
        assert ours.param_groups[0].keys() >= configuration.kwargs.keys()
        step_together(ours, theirs, steps=3)
        for mine, other, first in zip(params, others, start, strict=True):
            error = (mine - other).norm() / (other - first).norm()
            assert error < (0.03 if info.name == "Muon" else 1e-4)  # Muon multiplies in 16 bits


@pytest.mark.cublas
@pytest.mark.parametrize(("shape", "ratio"), [((8, 32), 0.5), ((32, 8), 1.0)])
def test_muons_unclamped_gain_falls_below_one_for_a_wide_matrix(device, shape, ratio):
    usual, unclamped = (torch.zeros(shape, device=device, requires_grad=True) for _ in range(2))
    step_together(FusedMuon([usual]), FusedMuon([unclamped], adjust_lr_fn="spectral_unclamped"))
    assert_same(unclamped, usual * ratio)


@each_info
def test_torchs_errors(info):
    cases = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    # Those with foreach=True are limits of torch's foreach code, which ours does not have.
    # For the dampening, see the next test.
    cases = [case for case in cases if not case.optimizer_error_input.kwargs.get("foreach")]
    cases = [case for case in cases if case.optimizer_error_input.kwargs.get("dampening") != 1.5]
    assert len(cases) >= 7
    for case in cases:
        given = case.optimizer_error_input
        params = parameters() if given.params is None else given.params
        with pytest.raises(case.error_type, match=case.error_regex):
            OURS[info.optim_cls](params, **given.kwargs)


def test_dampening_above_one_stays_allowed():
    """torch 2.16 refuses it, but programs and checkpoints from before may have it."""
    Trial(MOMENTUM, parameters(), dampening=1.5).run()


@each_info
def test_defaults_are_torchs(info):
    assert OURS[info.optim_cls](parameters()).defaults == info.optim_cls(parameters()).defaults


@pytest.mark.parametrize("cls", [FusedAdamW, CPUAdamW])
def test_the_w_classes_show_their_default(cls):
    assert inspect.signature(cls).parameters["weight_decay"].default == 0.01
    assert cls(parameters(), 0.1, (0.9, 0.99), 1e-8, 0.3).defaults["weight_decay"] == 0.3


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
        (torch.optim.AdamW, {"betas": (0.8, 0.9)}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.SGD, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("to_torch", [False, True], ids=["from torch", "to torch"])
def test_checkpoints_cross_over(cls, options, to_torch, device):
    make_saver, make_loader = (OURS[cls], cls) if to_torch else (cls, OURS[cls])
    params = parameters(device)
    saver = make_saver(params, lr=0.02, **options)
    step_together(saver, steps=3)
    loader = make_loader(clones(params))
    loader.load_state_dict(copy.deepcopy(saver.state_dict()))
    step_together(saver, loader, steps=3)
    assert_alike(*((saver, loader) if to_torch else (loader, saver)))


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 5),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda _: 0.9),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [1, 4]),
    "ConstantLR": lr_scheduler.ConstantLR,
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 4),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.8)], [3]
    ),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.8)]
    ),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    ("cls", "options"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9})]
)
@pytest.mark.parametrize("as_tensor", [False, True], ids=["float", "tensor"])
def test_every_scheduler(name, cls, options, as_tensor, device):
    params = parameters(device)
    ours = OURS[cls](params, lr=torch.tensor(0.05, device=device) if as_tensor else 0.05, **options)
    theirs = cls(clones(params), lr=0.05, **options)
    schedulers = [SCHEDULERS[name](optimizer) for optimizer in (ours, theirs)]
    for _ in range(8):
        step_together(ours, theirs)
        for scheduler in schedulers:
            scheduler.step(*([1.0] if name == "ReduceLROnPlateau" else []))
    assert_alike(ours, theirs)
