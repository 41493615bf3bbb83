"""Checkpoints of timm's Muon and of Keller Jordan's, made up here so that neither is needed."""

import copy

import pytest
import torch

from fused_optim import FusedMuon
from harness import clones, give_grads, parameters, through_a_file

USUAL = (3.4445, -4.7750, 2.0315)
QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
JORDANS = {"lr": 0.02, "weight_decay": 0.0, "momentum": 0.5}
TIMMS = {
    **{**JORDANS, "nesterov": False, "ns_steps": 5, "ns_coefficients": "quintic", "eps": 1e-7},
    **{"safety_factor": 1.0, "adjust_lr_fn": "match_rms_adamw", "conv_mode": "flatten"},
    **{"normalize_spatial": True, "fallback_lr_scale": 1.0, "betas": (0.9, 0.95), "algo": "muon"},
    **{"scale_eps": False, "capturable": False, "verbose": False},
}


def checkpoint(options, entries):
    group = {**options, "params": list(range(len(entries)))}
    return {"state": {at: e for at, e in enumerate(entries) if e}, "param_groups": [group]}


def timms_entry(param, use_muon):
    if use_muon:
        return {"use_muon": True, "momentum_buffer": torch.randn_like(param)}
    moments = {"exp_avg": torch.randn_like(param), "exp_avg_sq": torch.rand_like(param)}
    return {"use_muon": False, "step": torch.tensor(3.0), **moments}


def iterated(direction, rounds, safety=1.0):
    x = direction.double().flatten(1)
    x = x / (x.norm() * safety)
    for a, b, c in rounds:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.view(direction.shape)


def assert_moves_by(optimizer, params, expected):
    start = clones(params)
    optimizer.step()
    for param, origin, change in zip(params, start, expected, strict=True):
        assert (origin - param - change).norm() <= 0.03 * change.norm()


def assert_refused(optimizer, saved, message):
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict() == before


@pytest.mark.parametrize(
    ("options", "rounds"),
    [
        ({}, QUINTIC),
        ({"fallback_lr_scale": 0.01}, QUINTIC),  # no parameter here has AdamW
        ({"ns_steps": 2, "safety_factor": 1.5}, QUINTIC[:2]),
        ({"ns_steps": 0, "safety_factor": 2.0}, []),
        ({"ns_coefficients": "original"}, [USUAL] * 5),
        ({"ns_coefficients": [USUAL, QUINTIC[4]], "ns_steps": 3}, [USUAL, *QUINTIC[4:] * 2]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_timms_iteration_is_followed(options, rounds):
    [param] = params = parameters(shapes=[(16, 16, 4)])
    entry, optimizer = (
        timms_entry(param, True),
        FusedMuon([{"params": params, "matrices": "batch"}]),
    )
    untouched = copy.deepcopy(saved := checkpoint({**TIMMS, **options}, [entry]))
    optimizer.load_state_dict(saved)
    assert saved["param_groups"] == untouched["param_groups"]
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    give_grads(params)
    direction = (entry["momentum_buffer"] + param.grad) / 2
    update = iterated(direction, rounds, options.get("safety_factor", 1.0))
    assert_moves_by(optimizer, params, [0.02 * 0.2 * 64**0.5 * update])


def test_timms_rms_to_rms_is_the_unclamped_gain():
    [param] = params = parameters(shapes=[(16, 64)])
    entry, optimizer = timms_entry(param, True), FusedMuon(params)
    optimizer.load_state_dict(checkpoint({**TIMMS, "adjust_lr_fn": "rms_to_rms"}, [entry]))
    give_grads(params)
    update = iterated((entry["momentum_buffer"] + param.grad) / 2, QUINTIC)
    assert_moves_by(optimizer, params, [0.02 * 0.5 * update])


def test_a_group_that_timm_gave_adamw_by_its_shapes_is_followed():
    [param] = params = parameters(shapes=[(9,)])
    entry, optimizer = timms_entry(param, False), FusedMuon([{"params": params, "use_muon": False}])
    optimizer.load_state_dict(
        checkpoint({**TIMMS, "eps": 0.5, "adjust_lr_fn": "rms_to_rms"}, [entry])
    )
    reference = torch.optim.AdamW(twins := clones(params), 0.02, (0.9, 0.95), 0.5, 0.0)
    reference.state[twins[0]] = entry
    param.grad = twins[0].grad = torch.randn(9)
    optimizer.step()
    reference.step()
    torch.testing.assert_close(params, twins)


@pytest.mark.parametrize(
    ("use_muon", "options", "message"),
    [
        (True, {"algo": "adamuon"}, "algo='adamuon'"),
        (True, {"conv_mode": "batched"}, "conv_mode='batched'"),
        (True, {"scale_eps": True}, "scale_eps=True"),
        (True, {"adjust_lr_fn": None}, "adjust_lr_fn=None"),
        (True, {"ns_coefficients": "septic"}, "'septic'. Put the list"),
        (False, {"nesterov": True}, "nesterov=True"),
        (False, {"fallback_lr_scale": 0.01}, "fallback_lr_scale=0.01 .* multiply the rate"),
        (False, {"adamw_lr": 0.01}, "fallback_lr_scale=0.5"),
    ],
)
def test_timms_other_options_are_refused(use_muon, options, message):
    params = parameters(shapes=[(8, 8)])
    others = {key: value for key, value in TIMMS.items() if key != "fallback_lr_scale"}
    saved = checkpoint({**others, **options}, [timms_entry(params[0], use_muon)])
    assert_refused(FusedMuon([{"params": params, "use_muon": use_muon}]), saved, message)


def test_a_group_of_timms_with_both_rules_names_the_remedy():
    params = parameters(shapes=[(8, 8), (3, 8)])
    saved = checkpoint(TIMMS, [timms_entry(params[0], True), timms_entry(params[1], False)])
    assert_refused(FusedMuon(params), saved, "'fused-optim-muon'")


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 0, 3, 1]], ids=["as given", "sorted"])
def test_keller_jordans_is_followed_whatever_the_constructor_was_given(order):
    params = parameters(shapes=[(16, 48), (12, 8, 3, 3), (64, 16), (16, 48)])
    buffers = [torch.randn_like(param) for param in params]
    optimizer = FusedMuon(params, nesterov=False, ns_steps=2, adjust_lr_fn="match_rms_adamw")
    optimizer.load_state_dict(checkpoint(JORDANS, [{"momentum_buffer": buffers[k]} for k in order]))
    give_grads(params)
    expected = [
        0.02 * gain * iterated(0.25 * buffer + 0.75 * param.grad, [USUAL] * 5)
        for param, buffer, gain in zip(params, buffers, [1, 1, 2, 1], strict=True)
    ]
    assert_moves_by(optimizer, params, expected)


@pytest.mark.parametrize(
    ("shape", "options", "is_whole", "message"),
    [
        ((8, 8), {}, False, "one rank's parameters only"),
        ((16, 8, 1, 1), {}, True, "another gain"),
        ((8, 8, 3), {}, True, "other matrices"),
        ((8, 8), {"nesterov": True, "ns_steps": 5}, True, "a variant of Muon"),
    ],
)
def test_what_cannot_be_known_of_keller_jordans_is_refused(shape, options, is_whole, message):
    params = parameters(shapes=[shape] * 2)
    entry = {"momentum_buffer": torch.ones(shape)}
    saved = checkpoint({**JORDANS, **options}, [entry, entry if is_whole else {}])
    assert_refused(FusedMuon([{"params": params, "matrices": "flatten"}]), saved, message)
