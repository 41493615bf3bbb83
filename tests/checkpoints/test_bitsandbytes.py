"""Checkpoints that the real bitsandbytes has saved."""

import pytest
import torch

from fused_optim import FusedAdagrad, FusedAdamW, FusedLion, FusedSGD
from harness import assert_same, clones, parameters, snapshot, step_together, through_a_file

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]

# The first has a last block that is not full. bitsandbytes keeps the second in 32 bits.
SHAPES = [(65, 67), (5, 7)]
OPTIONS = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.125}


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


def started(bnb, name, device="cpu", dtype=torch.float32, **options):
    theirs = getattr(bnb.optim, name)(params := parameters(device, dtype, SHAPES), **options)
    step_together(theirs, steps=3)
    return theirs, clones(params)


def decoded(bnb, entry, number):
    values = entry[f"state{number}"]
    if values.dtype != torch.uint8:
        return values
    scales, table = entry[f"absmax{number}"], entry[f"qmap{number}"]
    return bnb.functional.dequantize_blockwise(values, absmax=scales, code=table, blocksize=256)


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize(("name", "cls"), [("AdamW", FusedAdamW), ("Lion", FusedLion)])
def test_the_state_is_theirs_and_so_is_the_next_step(bnb, device, name, cls, bits):
    theirs, params = started(bnb, f"{name}{bits}bit", device, **OPTIONS)
    saved = through_a_file(theirs.state_dict(), "cpu")
    (ours := cls(params)).load_state_dict(saved)
    assert_same(saved["state"], theirs.state_dict()["state"])
    for entry, their_entry in zip(ours.state.values(), theirs.state.values(), strict=True):
        assert entry["step"] == 3
        for number, key in enumerate(["exp_avg", "exp_avg_sq"][: 1 + (name == "AdamW")], start=1):
            assert_same(entry[key], decoded(bnb, their_entry, number))
    step_together(ours, theirs)
    # A kernel that decays a weight after its update, not before, differs by lr**2 * weight_decay.
    torch.testing.assert_close(params, theirs.param_groups[0]["params"], rtol=0, atol=5e-5)


@pytest.mark.parametrize("wrapped", [True, False], ids=["newer", "older"])
def test_it_converts_to_our_8_bits_under_offload(bnb, offloading, wrapped):
    theirs, params = started(bnb, "AdamW8bit", offloading, torch.bfloat16, **OPTIONS)
    saved = theirs.state_dict() if wrapped else torch.optim.Optimizer.state_dict(theirs)
    ours = FusedAdamW(params, state_dtype="int8", offload="state")
    ours.load_state_dict(through_a_file(saved))
    assert ours.state[params[0]].keys() >= {"exp_avg_q8v1", "exp_avg_sq_q8v1"}
    expected = decoded(bnb, next(iter(theirs.state.values())), 1).cpu()
    actual = ours.torch_state_dict("cpu")["state"][0]["exp_avg"]
    torch.testing.assert_close(actual, expected, rtol=2**-3, atol=1e-4)
    step_together(ours)
    assert all(param.isfinite().all() for param in params)


@pytest.mark.parametrize(
    ("name", "options", "cls", "message"),
    [
        ("AdamW8bit", {}, FusedLion, "load it into FusedAdamW"),
        ("Lion8bit", {}, FusedAdamW, "load it into FusedLion"),
        ("RMSprop8bit", {}, FusedLion, "only its AdamW and Lion"),
        ("SGD8bit", {"lr": 0.1, "momentum": 0.9}, FusedLion, "only its AdamW and Lion"),
        ("SGD8bit", {"lr": 0.1, "momentum": 0.9}, FusedSGD, "cannot load it"),
        ("Adagrad8bit", {}, FusedAdagrad, "cannot load it"),
        ("AdEMAMix8bit", {}, FusedAdamW, "betas|only its AdamW and Lion"),
        ("LAMB", {}, FusedAdamW, "only its AdamW and Lion"),
    ],
)
def test_another_of_their_optimizers_is_refused(bnb, name, options, cls, message):
    theirs, params = started(bnb, name, **options)
    step_together(ours := cls(params))
    before = snapshot(ours)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(theirs.state_dict())
    assert_same(ours, before)


@pytest.mark.parametrize("key", ["qmap2", "absmax1"])
def test_codes_without_their_table_or_scales_are_refused(bnb, key):
    theirs, params = started(bnb, "AdamW8bit")
    saved = torch.optim.Optimizer.state_dict(theirs)
    saved["state"][0][key] = saved["state"][0][key][:-1]
    with pytest.raises(ValueError, match="a table of 256 values and a scale for each block"):
        FusedAdamW(params).load_state_dict(saved)


@pytest.mark.parametrize("location", [None, "cpu"])
@pytest.mark.parametrize("bits", [32, 8])
def test_the_state_of_a_channels_last_filter_is_in_order(bnb, device, bits, location):
    [param] = parameters(device, shapes=[(32, 16, 3, 3)])
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    ours = FusedAdamW(clones([param]))
    step_together(theirs := getattr(bnb.optim, f"AdamW{bits}bit")([param]))
    ours.load_state_dict(through_a_file(theirs.state_dict(), location))
    [entry], expected = ours.state.values(), 0.1 * param.grad
    assert (entry["exp_avg"] - expected).norm() / expected.norm() < (0.02 if bits == 8 else 1e-6)
