"""Someone who changes one line, and gives no option of ours, gets the right result."""

import copy
import functools
import pickle
import weakref

import pytest
import torch
from torch.nn import Parameter

from fused_optim import (
    FusedAdafactor,
    FusedAdamW,
    FusedLAMB,
    FusedLion,
    FusedMuon,
    FusedSGD,
    extras,
)
from fused_optim._state import gpu_room
from fused_optim._state.location import Location
from fused_optim.compat import apex, colossalai, deepspeed
from harness import (
    INF,
    MODES,
    NAN,
    assert_converted,
    assert_same,
    clones,
    give_grads,
    parameters,
    params_of,
    python,
    snapshot,
    step_together,
    through_a_file,
)

MASTER = "master_low16v1"


def descend(optimizer, gradient, steps):
    for param in params_of(optimizer):
        param.grad = torch.full_like(param, gradient)
    for _ in range(steps):
        optimizer.step()


@pytest.mark.parametrize(
    ("dtype", "lr", "expected"), [(torch.bfloat16, 1e-3, 0.5), (torch.float16, 1e-4, 0.95)], ids=str
)
def test_small_updates_of_16_bit_weights_add_up(device, dtype, lr, expected):
    kept, rounded = (Parameter(torch.ones(8, dtype=dtype, device=device)) for _ in range(2))
    descend(FusedAdamW([kept], lr=lr, weight_decay=0), 1, 500)
    descend(FusedAdamW([rounded], lr=lr, weight_decay=0, master_weights=False), 1, 500)
    assert_same(kept.detach(), torch.full_like(kept, expected))
    assert (rounded == 1).all()


def test_masters_come_to_a_model_that_is_cast_after_the_optimizer_is_made():
    optimizer = FusedAdamW((model := torch.nn.Linear(3, 3)).parameters())
    model.bfloat16()
    step_together(optimizer)
    assert MASTER in optimizer.state[model.weight]


@pytest.mark.parametrize(
    "cls", [apex.FusedAdam, apex.FusedLAMB, colossalai.HybridAdam, deepspeed.FusedLion]
)
def test_a_peers_class_keeps_its_peers_rounding(cls):
    step_together(optimizer := cls(params := parameters(dtype=torch.bfloat16)))
    assert MASTER not in optimizer.state[params[0]]


@pytest.mark.parametrize("offload", [None, "state"])
@pytest.mark.parametrize(
    ("options", "of_bfloat16", "of_float16"),
    [
        ({}, {"random_id_philoxv1"}, {"master_fp32v1"}),
        ({"stochastic_rounding": False}, {MASTER}, {"master_fp32v1"}),
        ({"master_weights": True}, {MASTER}, {"master_fp32v1"}),
        ({"master_weights": False}, set(), set()),
    ],
    ids=str,
)
def test_adafactor_rounds_bfloat16_at_random(offloading, offload, options, of_bfloat16, of_float16):
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    params = [parameters(offloading, dtype, [(4, 8)])[0] for dtype in dtypes]
    step_together(optimizer := FusedAdafactor(params, offload=offload, **options), steps=2)
    found = [optimizer.state[p].keys() - {"step", "row_var", "col_var"} for p in params]
    assert found == [of_bfloat16, of_float16, set()]


@pytest.mark.parametrize("options", [{}, {"master_weights": False}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_adafactor_moves_16_bit_weights_as_far_as_float32_ones(device, dtype, options):
    narrow, wide = (
        Parameter(torch.ones(64, 64, device=device).to(d)) for d in (dtype, torch.float)
    )
    for param in (narrow, wide):
        descend(FusedAdafactor([param], lr=2**-4, **options), 2**-14, 4)
    assert narrow.float().mean().item() == pytest.approx(wide.mean().item(), abs=2**-8)
    assert wide.mean().item() == pytest.approx((1 - 2**-4) ** 4)


@pytest.mark.parametrize("options", [{"lr": 1.0}, {"lr": 1e-3}, {"weight_decay": 0.1}], ids=str)
def test_adafactor_refuses_what_transformers_would_read_otherwise(options):
    with pytest.raises(ValueError, match="transformers' keyword"):
        FusedAdafactor(parameters(), relative_step=True, **options)
    with pytest.raises(ValueError, match="transformers' keyword"):
        FusedAdafactor([{"params": parameters(), "relative_step": True}], **options)


def test_adafactors_relative_step_at_its_default_rate_is_that_of_transformers():
    theirs = pytest.importorskip("transformers.optimization").Adafactor
    ours = FusedAdafactor(params := parameters(), relative_step=True, scale_parameter=True)
    step_together(ours, other := theirs(clones(params)), steps=5)
    torch.testing.assert_close(params, params_of(other))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cls", [FusedAdamW, FusedAdafactor])
def test_a_default_optimizer_keeps_a_checkpoints_masters(device, cls, dtype):
    saver = cls(params := parameters(device, dtype), master_weights=True)
    step_together(saver, steps=3)
    (default := cls(clones(params))).load_state_dict(through_a_file(saver.state_dict()))
    (plain := cls(clones(params), master_weights=False)).load_state_dict(saver.state_dict())
    step_together(saver, default, plain)
    assert_same(default, saver)
    assert not any(key.startswith("master") for entry in plain.state.values() for key in entry)


@pytest.mark.parametrize("count", [2**24 - 100, 2**24, 2**30])
def test_random_rounding_stays_random_where_a_float32_count_stops(backend, count):
    weight = Parameter(torch.full((8192,), 1.5, dtype=torch.bfloat16, device=backend))
    optimizer = FusedSGD([weight], lr=2**-12, stochastic_rounding=True)
    optimizer.init_state()
    optimizer.state[weight]["step"].fill_(count)
    descend(optimizer, 1, 256)
    resumed = FusedSGD(clones([weight]), stochastic_rounding=True)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (optimizer, resumed):
        descend(each, 1, 256)
    assert_same(resumed, optimizer)
    # Each weight has gone down by 2^-7 with a chance of 1/32, 512 times over.
    assert weight.float().mean().item() == pytest.approx(1.375, abs=2e-3)
    assert weight.float().std().item() == pytest.approx(2**-7 * (512 * 31 / 32**2) ** 0.5, rel=0.05)


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_lion_shows_a_bad_gradient_in_its_weight(backend, bad):
    optimizer = FusedLion([weight := Parameter(torch.ones(3, device=backend))], lr=0.25)
    weight.grad = torch.tensor([1.0, bad, 0.0], device=backend)
    optimizer.step()
    assert_same(weight.detach(), torch.tensor([0.75, NAN, 1.0]))


def extra(name):
    return pytest.param(getattr(extras, name), id=name, marks=pytest.mark.compiler)


def assert_keeps_a_mask(make, params, **options):
    mask = torch.ones_like(params[0], dtype=torch.bool).triu(1)
    params[0].data.masked_fill_(mask, -INF)
    optimizer = make(params, lr=0.01, weight_decay=0.1, **options)
    step_together(optimizer, steps=3)
    averages = [optimizer.ema_weight(params[0])] if "ema_decay" in options else []
    for weights in (params[0], optimizer.master_weight(params[0]), *averages):
        assert torch.equal(weights == -INF, mask)
        assert weights[~mask].isfinite().all()


@pytest.mark.parametrize(
    "make",
    [
        FusedAdamW,
        FusedLion,
        FusedLAMB,
        pytest.param(FusedMuon, marks=pytest.mark.cublas),
        functools.partial(FusedSGD, wd_after_momentum=True),
        functools.partial(FusedAdafactor, scale_parameter=False, relative_step=False),
        functools.partial(apex.FusedAdagrad, adagrad_w_mode=True),
        *map(extra, ["CautiousAdamW", "StableAdamW", "AdEMAMix", "NovoGrad"]),
    ],
)
def test_decay_leaves_an_infinite_weight_as_it_is(device, make):
    assert_keeps_a_mask(make, parameters(device, shapes=[(9, 9)]))


@pytest.mark.parametrize("decay", [0.25, 0.99])
def test_so_do_the_average_and_every_format(backend, mode, decay):
    dtype, options = MODES[mode]
    params = parameters(backend, dtype, [(65, 67)])
    assert_keeps_a_mask(FusedAdamW, params, ema_decay=decay, **options)


def test_the_settings_are_properties(device):
    optimizer = FusedSGD(params := parameters(device), lr=1.0)
    assert (optimizer.max_grad_norm, optimizer.skip_nonfinite) == (None, False)
    optimizer.max_grad_norm = 0.001
    step_together(optimizer, given := FusedSGD(clones(params), lr=1.0, max_grad_norm=0.001))
    assert_same(optimizer, given)

    optimizer.max_grad_norm, optimizer.skip_nonfinite = None, True
    params[0].grad[0] = NAN
    optimizer.step()
    assert_same(optimizer, given)
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert (twin.max_grad_norm, twin.skip_nonfinite) == (None, True)


def test_a_property_is_newer_than_a_key_in_the_groups():
    optimizer = FusedSGD(parameters())
    optimizer.param_groups[0]["max_grad_norm"] = 2.0
    optimizer.max_grad_norm = 3.0
    step_together(optimizer)
    assert optimizer.max_grad_norm == 3.0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_grad_norm", -1),
        ("max_grad_norm", "1"),
        ("skip_nonfinite", "no"),
        ("num_threads", 0),
        ("norm_group", "all"),
        ("fuse_grad_scaler", 2),
    ],
)
def test_a_bad_setting_is_refused(name, value):
    before = getattr(optimizer := FusedSGD(parameters()), name)
    with pytest.raises((TypeError, ValueError), match=name):
        setattr(optimizer, name, value)
    assert getattr(optimizer, name) == before


def test_clipping_cannot_begin_in_the_middle_of_a_step_in_backward():
    optimizer = FusedSGD(parameters())
    with optimizer.step_in_backward(), pytest.raises(RuntimeError, match="cannot be set inside"):
        optimizer.max_grad_norm = 1.0


def test_state_of_gives_float32_copies(device, mode):
    dtype, options = MODES[mode]
    optimizer = FusedAdamW(params := parameters(device, dtype, [(65, 67)]), **options)
    assert optimizer.state_of(params[0]) == {}
    step_together(optimizer)
    state, grad, before = optimizer.state_of(params[0]), params[0].grad.float(), snapshot(optimizer)
    expected = {"exp_avg": 0.1 * grad, "exp_avg_sq": 0.001 * grad**2}
    if options.get("state_dtype") == torch.int4:
        assert_converted(state, expected, torch.int4, is_at_random=True)
    else:
        rtol = 2**-2 if "state_dtype" in options else 1e-6
        torch.testing.assert_close(state, expected, rtol=rtol, atol=0, check_device=False)
    for buffer in state.values():
        buffer.zero_()
    assert_same(optimizer, before)
    with pytest.raises(ValueError, match="does not have"):
        optimizer.state_of(torch.ones(1))


def test_state_of_has_torchs_names_and_shapes():
    ours = FusedAdafactor(params := parameters())
    step_together(ours, theirs := torch.optim.Adafactor(clones(params)))
    for param, entry in zip(params, theirs.state.values(), strict=True):
        del entry["step"]
        torch.testing.assert_close(ours.state_of(param), entry)


FITS_IN_HALF = r"needs 0.671 GB .* would fit: state_dtype='int8' needs 0.277 GB; .*offload='state'"


@pytest.mark.parametrize("make_state", ["step", "init_state", "load"])
def test_a_lack_of_room_for_the_state_names_what_would_fit(monkeypatch, make_state):
    weight = Parameter(torch.empty(2**26, dtype=torch.bfloat16))
    weight.grad, optimizer = weight.detach(), FusedAdamW([weight])
    entry = {"step": 1, **dict.fromkeys(["exp_avg", "exp_avg_sq"], weight.detach())}
    load = functools.partial(
        optimizer.load_state_dict, {**optimizer.state_dict(), "state": {0: entry}}
    )

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Location, "new", fail)
    monkeypatch.setattr(gpu_room, "free_bytes", lambda _: 5 * 2**26)
    with pytest.raises(torch.OutOfMemoryError, match=FITS_IN_HALF):
        getattr(optimizer, make_state, load)()


def test_the_error_does_not_keep_the_state_that_was_made_so_far(monkeypatch):
    give_grads(params := parameters())
    made, new = [], Location.new

    def fail_late(*arguments):
        if len(made) == 3:
            raise torch.OutOfMemoryError
        made.append(weakref.ref(array := new(*arguments)))
        return array

    monkeypatch.setattr(Location, "new", fail_late)
    monkeypatch.setattr(gpu_room, "free_bytes", lambda _: 0)
    with pytest.raises(torch.OutOfMemoryError) as kept:
        FusedAdamW(params).step()
    assert kept.tb is not None
    assert [array() for array in made] == [None] * 3


@pytest.fixture
def cap_gpu_memory():
    """Takes how many more bytes torch's allocator may reserve."""

    def cap(room):
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.cuda
def test_what_it_names_does_fit_on_the_gpu(cap_gpu_memory, after_the_self_check):
    params = [Parameter(torch.ones(2**23, dtype=torch.bfloat16, device="cuda")) for _ in range(8)]
    for param in params:
        param.grad = torch.ones_like(param)
    cap_gpu_memory(5 * 2**26)
    with pytest.raises(torch.OutOfMemoryError, match=r"state_dtype='int8' needs 0\.277 GB"):
        FusedAdamW(params, lr=0.5).step()
    assert all((param == 1).all() for param in params)
    FusedAdamW(params, lr=0.5, weight_decay=0, state_dtype="int8").step()
    assert all((param == 0.5).all() for param in params)


@pytest.mark.cuda
@pytest.mark.cublas
def test_muon_finds_a_lack_of_memory_before_it_writes(cap_gpu_memory):
    weight = Parameter(torch.randn(2048, 6144, device="cuda").T)
    optimizer = FusedMuon([{"params": [weight], "split_sizes": [4096, 1024, 1024]}])
    step_together(optimizer)
    before = [tensor.cpu() for tensor in (weight.detach(), *optimizer.state[weight].values())]
    for megabytes in range(0, 400, 8):
        cap_gpu_memory(megabytes << 20)
        try:
            optimizer.step()
            break
        except torch.OutOfMemoryError:
            now = (weight.detach(), *optimizer.state[weight].values())
            assert_same([tensor.cpu() for tensor in now], before)
    assert optimizer.state[weight]["step"] == 2


def test_muon_asks_for_the_memory_of_its_iteration_before_it_writes(monkeypatch):
    weight = Parameter(torch.randn(32, 96).T)
    optimizer = FusedMuon([{"params": [weight], "split_sizes": [64, 16, 16]}])
    step_together(optimizer)
    before, empty = snapshot(optimizer), torch.empty

    def without_workspace(*args, **kwargs):
        if kwargs.get("dtype") == torch.uint8:
            raise torch.OutOfMemoryError
        return empty(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):  # noqa: PT012
        patch.setattr(torch, "empty", without_workspace)
        optimizer.step()
    assert_same(optimizer, before)
    optimizer.step()
    assert optimizer.state[weight]["step"] == 2


@pytest.mark.parametrize("cls", [FusedSGD, FusedLAMB, FusedLion, FusedMuon, FusedAdafactor])
def test_torchs_choice_of_an_implementation_stays_in_the_groups(cls):
    params, choice = parameters(shapes=[(3, 4)]), {"capturable": True, "fused": True}
    optimizer = cls(params, **choice)
    give_grads(params)
    optimizer.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert optimizer.param_groups[0].items() >= choice.items()


IMPORTING = """
import signal, torch, torch.distributed.fsdp.sharded_grad_scaler as sharded
from torch.nn.modules import module
from torch.optim import optimizer

def everything():
    owners = [torch, torch.autograd, torch.Tensor, torch.nn.Module, torch.optim.Optimizer, module,
              optimizer, torch.amp.GradScaler, sharded.ShardedGradScaler]
    return signal.getsignal(signal.SIGINT), [
        {k: len(v) if isinstance(v, dict) else id(v) for k, v in vars(each).items()}
        for each in owners
    ]

torch.optim.SGD([weight := torch.ones(2, requires_grad=True)])  # imports torch._dynamo
before = everything()
import fused_optim, fused_optim.compat.apex, fused_optim.extras
assert everything() == before
with fused_optim.FusedSGD([weight]).step_in_backward():
    weight.sum().backward()
assert everything() == before
"""


def test_nothing_in_torch_is_changed_outside_an_open_block():
    assert python("-c", IMPORTING).returncode == 0
