"""NorMuon, cautious decay, AdaMuon and Hyperball, and other libraries' keys for them."""

import re

import pytest
import torch

import reference
from fused_optim import FusedAdam, FusedAdamW, FusedLion, FusedMuon, extras
from harness import (
    ROOT,
    assert_same,
    clones,
    exact,
    parameters,
    params_of,
    random,
    step_together,
    through_a_file,
)
from matrix_rules import CONVERGING, LAYOUTS, ByMatrix, lopsided

pytestmark = pytest.mark.cublas
SHAPES = [(48, 96), (96, 40), (128, 320)]


def assert_moved_alike(ours, theirs, starts, error):
    for got, want, start in zip(ours, theirs, starts, strict=True):
        assert (exact(got) - exact(want)).norm() < error * (exact(want) - exact(start)).norm()


@pytest.mark.parametrize("beta2", [0.0, 0.9])
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: str(layout[0]))
def test_normuon_follows_the_recurrence_in_each_matrix(device, layout, beta2):
    shape, arrange, keys = layout
    param = torch.nn.Parameter(arrange(lopsided(shape, device, torch.float32)))
    options = {"lr": 0.5, "weight_decay": 0.01, "beta2": beta2, "ns_coefficients": CONVERGING}
    optimizer = FusedMuon([{"params": [param], **keys}], ns_steps=2, **options)
    matrices = ByMatrix(None, {}, {"params": [param], **keys}).matrices
    options = {**reference.DEFAULTS[reference.muon], **options, "ns_steps": 2}
    expected = starts = matrices(exact(param))
    states = [{} for _ in starts]
    for _ in range(3):
        param.grad = arrange(lopsided(shape, device, torch.float32))
        optimizer.step()
        each = zip(expected, matrices(exact(param.grad)), states, strict=True)
        expected = [reference.step(reference.muon, *triple, options) for triple in each]
    assert_moved_alike(matrices(param), expected, starts, 0.01)
    variances = matrices(exact(optimizer.state[param]["variance_neuron"]))
    wanted = [state["variance_neuron"] for state in states]
    torch.testing.assert_close(variances, wanted, rtol=0.03, atol=0)


def test_normuon_can_be_turned_on_and_off_and_resumes_exactly(device):
    optimizer = FusedMuon(params := parameters(device, shapes=SHAPES), lr=0.1)
    step_together(optimizer)
    assert optimizer.state[params[0]].keys() == {"step", "momentum_buffer"}
    assert "beta2" not in optimizer.state_dict()["param_groups"][0]
    optimizer.param_groups[0].update(beta2=0.9, cautious_weight_decay=True)
    step_together(optimizer)
    resumed = FusedMuon(clones(params))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    step_together(optimizer, resumed)
    assert_same(resumed, optimizer)
    variance = optimizer.state_of(params[0])["variance_neuron"]
    optimizer.param_groups[0]["beta2"] = None
    step_together(optimizer)
    assert_same(optimizer.state_of(params[0])["variance_neuron"], variance)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (FusedAdamW, {}),
        (FusedAdam, {"amsgrad": True}),
        (FusedMuon, {}),
        (FusedMuon, {"beta2": 0.9}),
    ],
)
def test_cautious_decay_takes_the_weights_that_move_towards_zero(backend, cls, options):
    (start,) = parameters(backend, shapes=[(37, 70)])
    undecayed, usual, cautious = optimizers = [
        cls(clones([start]), lr=0.125, **options, **own)
        for own in (
            {"weight_decay": 0.0},
            {"weight_decay": 0.5},
            {"weight_decay": 0.5, "cautious_weight_decay": True},
        )
    ]
    step_together(*optimizers)
    (moved,), (decayed,), (actual,) = map(params_of, (undecayed, usual, cautious))
    agrees = (start - moved) * start >= 0
    assert 0.3 < agrees.float().mean() < 0.7
    is_told = moved != start  # a smaller update shows no sign
    assert_same(actual[is_told], torch.where(agrees, decayed, moved)[is_told])


def test_the_adamw_groups_of_muon_decay_cautiously_too():
    options = {"lr": 1e-3, "weight_decay": 0.5, "cautious_weight_decay": True}
    ours = FusedMuon(
        [{"params": (params := parameters()), "use_muon": False}], beta2=0.5, **options
    )
    step_together(ours, adamw := FusedAdamW(clones(params), betas=(0.9, 0.95), **options), steps=2)
    assert_same(ours, adamw)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: FusedMuon(p, beta2=1.0), "beta2"),
        (lambda p: FusedMuon(p, beta2=False), "number or None"),
        (lambda p: FusedMuon([{"params": p, "use_muon": "false"}]), "True or False"),
        (lambda p: extras.AdaMuon([{"params": p, "algorithm": "normuon"}]), "'adamuon' or"),
        (lambda p: FusedMuon(p, beta2="0.95"), "beta2 must be a number"),
        (lambda p: FusedMuon(p, cautious_weight_decay="false"), "True or False"),
        (lambda p: FusedAdam(p, cautious_weight_decay=True, adamw_mode=False), "decoupled"),
        (lambda p: FusedLion([{"params": p, "cautious_wd": True}]), "cautious_wd=False"),
        (lambda p: FusedAdamW([{"params": p, "caution": True}]), "caution=False"),
    ],
)
def test_options_that_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(parameters(shapes=[(4, 4)]))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"kind": "muon", "beta2": 0.9, "ns_steps": 3}, {"beta2": 0.9, "ns_steps": 3}),
        ({"kind": "adamw", "betas": (0.8, 0.96)}, {"use_muon": False, "betas": (0.8, 0.96)}),
        ({"algorithm": "NorMuon"}, {"beta2": 0.95}),
        ({"algorithm": "normuon", "muon_beta2": 0.5, "mu": 0.8}, {"beta2": 0.5, "momentum": 0.8}),
        ({"cautious_wd": True, "epsilon": 1e3}, {"cautious_weight_decay": True, "eps": 1e3}),
        ({"algorithm": "adamw", "beta1": 0.7}, {"use_muon": False, "betas": (0.7, 0.95)}),
        ({"algorithm": "adamw", "beta2": 0.7}, {"use_muon": False, "betas": (0.9, 0.7)}),
        ({"num_heads": 3}, {"split_sizes": [4, 4, 4]}),
        ({"adjust_lr": "rms_norm", "flatten": True}, {"adjust_lr_fn": "match_rms_adamw"}),
        ({"adjust_lr": "spectral_norm"}, {"adjust_lr_fn": "spectral_unclamped"}),
        ({"algo": "muon", "conv_mode": "flatten", "caution": False}, {}),
        ({"kind": "attention"}, {}),
    ],
    ids=str,
)
def test_the_keys_of_other_libraries_are_followed(theirs, ours):
    params = parameters(shapes=[(12, 20), (12, 5)])
    given = FusedMuon([{"params": iter(params), **theirs}], lr=0.1)
    expected = FusedMuon([{"params": clones(params), **ours}], lr=0.1)
    step_together(given, expected, steps=2)
    assert_same(given, expected)
    assert given.param_groups[0].get("kind") == theirs.get("kind")


def test_such_a_key_is_followed_between_steps():
    given = FusedMuon(params := parameters(shapes=[(12, 20)]), lr=0.1)
    expected = FusedMuon(clones(params), lr=0.1)
    step_together(given, expected)
    given.param_groups[0].update(mu=0.5, muon_beta2=0.9, num_heads=2)
    expected.param_groups[0].update(momentum=0.5, beta2=0.9, split_sizes=[6, 6])
    step_together(given, expected, steps=2)
    assert_same(given, expected)


def test_a_schedule_may_write_either_spelling_and_resumes():
    def make(params, *keys):
        return FusedMuon([{"params": [p], **own} for p, own in zip(params, keys, strict=True)], 0.1)

    params, theirs = parameters(shapes=[(12, 20), (12,)]), ({"mu": 0.9}, {"algorithm": "adamw"})
    given = make(params, *theirs)
    expected = make(clones(params), {"momentum": 0.9}, {"use_muon": False})
    for _ in range(2):
        (muon, adamw), (our_muon, our_adamw) = given.param_groups, expected.param_groups
        muon["mu"] *= 0.5
        our_muon["momentum"] *= 0.5
        adamw["beta2"] *= 0.75
        our_adamw["betas"] = (our_adamw["betas"][0], our_adamw["betas"][1] * 0.75)
        step_together(given, expected)
        for each in (given, expected):
            each.param_groups[0]["momentum"], each.param_groups[1]["betas"] = 0.8, (0.7, 0.6)
        saved, given = through_a_file(given.state_dict()), make(params, *theirs)
        given.load_state_dict(saved)
        step_together(given, expected)
        assert_same(given, expected)


@pytest.mark.parametrize(("cls", "rate"), [(extras.AdaMuon, 0.003), (extras.Hyperball, 0.001)])
def test_the_rate_of_a_rules_adamw_groups(cls, rate):
    assert cls([{"params": parameters(), "use_muon": False}], 0.003).param_groups[0]["lr"] == rate


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": "lion"},
        {"algorithm": "dion2"},
        {"algo": "adamuon"},
        {"kind": "muon", "use_muon": False},
        {"kind": "adamw", "use_muon": True},
        {"conv_mode": "batched"},
        {"adjust_lr": None},
        {"num_heads": 5},
        {"num_heads": "3"},
        {"num_heads": 3, "split_sizes": [6, 6]},
        {"beta1": 0.9},
        {"fallback_lr_scale": 0.1, "use_fallback": True},
        {"per_head": True},
        {"kind": "muon", "algorithm": "adamw"},
        {"caution": True},
        {"scale_eps": True},
    ],
    ids=str,
)
def test_the_keys_that_cannot_be_followed_raise(keys):
    with pytest.raises(ValueError, match=f"{next(iter(keys))}="):
        FusedMuon([{"params": parameters(shapes=[(12, 20)]), **keys}])


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"num_heads": 4}, {"split_sizes": (32, 16)}], ids=str)
def test_normuon_is_dions(device, keys):
    dion = pytest.importorskip("dion")
    params = parameters(device, shapes=[(48, 96), (48, 20)])
    starts, options = clones(params), {"lr": 0.1, "weight_decay": 0.1, "nesterov": True}

    def iterate(x, epsilon):
        """dion's own iteration magnifies its rounding to several per cent on such matrices."""
        each = [
            reference.orthogonalized(m.double(), [CONVERGING] * 5)
            for m in x.reshape(-1, *x.shape[-2:])
        ]
        return torch.stack(each).view(x.shape).to(x.dtype)

    ours = FusedMuon(
        [{"params": params, **keys}],
        ns_coefficients=CONVERGING,
        adjust_lr_fn="spectral_unclamped",
        beta2=0.95,
        cautious_weight_decay=True,
        **options,
    )
    theirs = dion.NorMuon(
        [{"params": clones(params), **keys}],
        cautious_wd=True,
        newton_schulz_func=iterate,
        **options,
    )
    with torch.compiler.set_stance("force_eager"):
        step_together(ours, theirs, steps=10)
    assert_moved_alike(params, params_of(theirs), starts, 0.015)
    with pytest.raises(ValueError, match="from dion"):
        ours.load_state_dict(theirs.state_dict())


@pytest.mark.slow
@pytest.mark.compiler
def test_adamuon_is_timms(device):
    timm_optim = pytest.importorskip("timm.optim")
    starts, options = parameters(device, shapes=SHAPES), {"weight_decay": 0.1, "nesterov": True}
    options |= {"lr": 0.01, "eps": 1e-3, "ns_coefficients": CONVERGING}
    ours = extras.AdaMuon(clones(starts), **options)
    theirs = timm_optim.Muon(clones(starts), algo="adamuon", betas=(0.9, 0.95), **options)
    step_together(ours, theirs, steps=10)
    assert_moved_alike(params_of(ours), params_of(theirs), starts, 0.03)


@pytest.mark.compiler
def test_hyperball_keeps_each_matrix_at_its_first_norm(device):
    split, zeros = parameters(device, shapes=[(24, 16), (8, 16)])
    zeros.data.zero_()
    optimizer = extras.Hyperball([{"params": [split], "split_sizes": [16, 8]}, {"params": [zeros]}])
    norms, start = [part.norm() for part in split.detach().split([16, 8])], split.detach().clone()
    step_together(optimizer)
    assert 0 < torch.linalg.matrix_norm(zeros.detach(), 2) < 1.3 * 0.01  # as Muon would move it
    step_together(optimizer, steps=50)
    torch.testing.assert_close([part.norm() for part in split.split([16, 8])], norms)
    assert zeros.norm() > 0.1
    assert (split - start).norm() > 0.05 * start.norm()


@pytest.mark.parametrize("key_heads", [4, 2])
def test_the_manuals_qk_clip_caps_the_logits_and_keeps_the_masters(device, key_heads):
    page = (ROOT / "docs/muon-variants.md").read_text()
    exec(re.search(r"^def clip_qk.*?(?=```)", page, re.DOTALL | re.MULTILINE)[0], names := {})
    layers = torch.nn.ModuleList(torch.nn.Linear(32, 8 * heads) for heads in (4, key_heads))
    matrices, biases = zip(
        *(each.parameters() for each in layers.to(device).bfloat16()), strict=True
    )
    optimizer = FusedMuon([{"params": matrices}, {"params": biases, "use_muon": False}], lr=0.02)
    step_together(optimizer, steps=2)
    inputs = random((16, 32), device)

    def largest_logits():
        masters = ([*map(optimizer.master_weight, layer.parameters())] for layer in layers)
        q, k = (torch.nn.functional.linear(inputs, *each).view(16, -1, 8) for each in masters)
        return torch.einsum("ahd,bhd->hab", q, k.repeat_interleave(4 // key_heads, 1)).amax((1, 2))

    before, masters = largest_logits(), optimizer.master_weight(matrices[0])
    limit = float(before.sort().values[1])
    names["clip_qk"](optimizer, *layers, before, limit)
    torch.testing.assert_close(largest_logits(), before.clamp(max=limit), rtol=1e-5, atol=0)
    is_below = (before <= limit).repeat_interleave(8)
    assert_same(optimizer.master_weight(matrices[0])[is_below], masters[is_below])
