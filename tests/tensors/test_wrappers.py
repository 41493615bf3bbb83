"""A parameter that wraps one plain tensor trains as that tensor would."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from fused_optim import FusedAdafactor, FusedAdamW, FusedMuon, clip_grad_norm_
from harness import MODES, assert_same, give_grads, params_of, random, through_a_file
from wrapped import WRAPPERS, plain, wrapped

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def pair(wrapper, cls, device, dtype=torch.float32, **options):
    weights = random((65, 64), device, dtype)
    params = nn.Parameter(wrapped(wrapper, weights.clone())), nn.Parameter(weights)
    return [cls([param], lr=0.1, **options) for param in params]


def step_both(ours, expected):
    give_grads(params_of(expected))
    params_of(ours)[0].grad = params_of(expected)[0].grad.clone()
    ours.step()
    expected.step()


def assert_holds_the_same(ours, expected):
    (param,), (other,) = params_of(ours), params_of(expected)
    assert_same([plain(param), ours.state[param]], [other, expected.state[other]])
    assert {type(value) for value in ours.state[param].values()} == {torch.Tensor}


@pytest.mark.parametrize("cls", [FusedAdamW, FusedAdafactor, FusedMuon])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_it_gets_the_bits_of_a_plain_parameter_and_resumes(offloading, wrapper, cls, mode):
    dtype, options = MODES[mode]
    ours, expected = pair(
        wrapper, cls, offloading, dtype, max_grad_norm=1, ema_decay=0.5, **options
    )
    for _ in range(2):
        step_both(ours, expected)
    ours.load_state_dict(through_a_file(ours.state_dict()))
    step_both(ours, expected)
    assert_holds_the_same(ours, expected)
    assert_holds_the_same(copy.deepcopy(ours), expected)


@pytest.mark.parametrize("wrapper", ["float8", "bitnet"])
def test_no_write_leaves_a_stale_scale(device, wrapper):
    ours, expected = pair(wrapper, FusedAdamW, device, ema_decay=0.5)
    (param,), scale = params_of(ours), torch.ones((), device=device)

    def is_dropped():
        found, param._precomputed_scale = param._precomputed_scale, scale
        return found is None

    is_dropped()
    for _ in range(2):  # the first step goes through Python
        step_both(ours, expected)
        assert is_dropped()
    with ours.ema_weights():
        assert is_dropped()
    assert is_dropped()
    ours.set_master_weight(param, torch.ones(65, 64, device=device))
    assert is_dropped()
    assert plain(param).eq(1).all()
    ours.master_weight(param), ours.state_dict(), ours.memory_report()
    assert not is_dropped()


@pytest.mark.parametrize("recipe", ["float8", "int8", "bitnet"])
def test_torchaos_recipes_train_as_with_torchs_optimizer(recipe):
    torchao = pytest.importorskip("torchao")
    from torchao.prototype import quantized_training

    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    if recipe == "float8":
        config = torchao.float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
        torchao.float8.convert_to_float8_training(model, config=config)
    else:
        name = "Int8MixedPrecisionTrainingConfig" if recipe == "int8" else "bitnet_training"
        torchao.quantization.quantize_(model, getattr(quantized_training, name)())
    assert type(model[0].weight) not in (nn.Parameter, torch.Tensor)
    twin, batch = copy.deepcopy(model), random((32, 32))
    ours, torchs = FusedAdamW(model.parameters()), torch.optim.AdamW(twin.parameters())
    for _ in range(3):
        model(batch).square().mean().backward()
        clip_grad_norm_(model.parameters(), 0.1)
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = param.grad.clone()
        for optimizer in (ours, torchs):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*([*map(plain, each.parameters())] for each in (model, twin)))


class Doubled(torch.Tensor):
    @staticmethod
    def __new__(cls, half):
        return torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype)

    def __init__(self, half):
        self.held = half

    def __tensor_flatten__(self):
        return ["held"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten.detach.default:
            return cls(arguments[0].held)
        return function(*tree_map_only(cls, lambda x: 2 * x.held, arguments), **keywords or {})


@pytest.mark.parametrize("make", [Doubled, lambda weights: wrapped("quantised", weights)])
def test_any_other_subclass_raises(make):
    param = nn.Parameter(make(random((8, 8))))
    optimizer, param.grad = FusedAdamW([param]), random((8, 8))
    with pytest.raises(TypeError, match=f"is a {type(param).__name__}.*expected a plain tensor"):
        optimizer.step()
    assert not optimizer.state
