"""Filters, stacks and fused projections: each matrix is updated as a parameter of its own is."""

import pytest
import torch

from fused_optim import FusedMuon
from harness import (
    INF,
    MODES,
    assert_same,
    clones,
    give_grads,
    parameters,
    params_of,
    random,
    snapshot,
    step_together,
    through_a_file,
)

pytestmark = pytest.mark.cublas

BATCH, FLATTEN = {"matrices": "batch"}, {"matrices": "flatten"}
# A shape, the order of its dimensions in memory, and its group's keys.
LAYOUTS = {
    "filter": ((40, 12, 3, 3), None, {}),
    "channels_last filter": ((40, 12, 3, 3), (0, 2, 3, 1), {}),
    "filter with its rows innermost": ((40, 12, 3, 3), (1, 2, 3, 0), {}),
    "filter with its rows in the middle": ((40, 12, 3, 3), (1, 0, 2, 3), {}),
    "1-D filter": ((96, 9, 5), None, FLATTEN),
    "experts": ((5, 32, 40), None, BATCH),
    "experts that share blocks": ((5, 33, 27), None, BATCH),
    "transposed experts": ((5, 40, 32), (0, 2, 1), BATCH),
    "interleaved experts": ((5, 40, 32), (1, 0, 2), BATCH),
    "layers of experts": ((2, 3, 48, 16), (1, 0, 2, 3), BATCH),
    "fused": ((160, 32), None, {"split_sizes": [128, 16, 16]}),
    "fused with parts that share blocks": ((150, 31), None, {"split_sizes": [101, 42, 7]}),
    "fused and transposed": ((160, 32), (1, 0), {"split_sizes": [128, 16, 16]}),
    "fused experts": ((3, 96, 16), None, {**BATCH, "split_sizes": [64, 32]}),
    "fused filter": ((48, 10, 3, 3), (0, 2, 3, 1), {"split_sizes": [32, 16]}),
}


def laid_out(name, device, dtype=torch.float32):
    shape, order, keys = LAYOUTS[name]
    order = order or tuple(range(len(shape)))
    param = torch.empty_permuted(shape, order, dtype=dtype, device=device)
    return param.copy_(random(shape)), keys


def matrices_of(tensor, keys):
    is_batch = keys.get("matrices") == "batch"
    stack = tensor.reshape(-1, *tensor.shape[-2:]) if is_batch else tensor.flatten(1)[None]
    parts = (part for each in stack for part in each.split(keys.get("split_sizes", len(each))))
    return [part.float().clone(memory_format=torch.contiguous_format) for part in parts]


@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_matrix_moves_as_under_torch(device, name, adjust):
    param, keys = laid_out(name, device)
    start, apart = matrices_of(param, keys), matrices_of(param, keys)
    ours = FusedMuon([{"params": [param], **keys}], lr=0.02, adjust_lr_fn=adjust)
    theirs = torch.optim.Muon(apart, lr=0.02, adjust_lr_fn=adjust)
    for _ in range(3):
        # Rows of different sizes show a norm that is shared between matrices.
        sizes = torch.logspace(0, 1, len(param), device=device).view(-1, *[1] * (param.ndim - 1))
        param.grad = random(param.shape, device) * sizes
        for matrix, grad in zip(apart, matrices_of(param.grad, keys), strict=True):
            matrix.grad = grad
        ours.step()
        theirs.step()
    assert ours.state[param]["step"] == 3
    for moved, expected, origin in zip(matrices_of(param, keys), apart, start, strict=True):
        assert (moved - expected).norm() <= 0.03 * (expected - origin).norm()


@pytest.mark.parametrize("name", LAYOUTS)
def test_in_every_format(device, mode, name):
    """The momentum has the bits that it has in one matrix, and the weights follow float32 Muon."""
    dtype, options = MODES[mode]
    param, keys = laid_out(name, device, dtype)
    options = {"lr": 1.0, **options}
    ours = FusedMuon([{"params": [param], **keys}], **options)
    in_one = FusedMuon([{"params": [param.clone()], **FLATTEN}], **options)
    for _ in range(2):
        # The weights are small beside the update, so that their rounding cannot hide an error.
        ours.set_master_weight(param, start := random(param.shape, device, dtype).float() / 64)
        plain = FusedMuon([{"params": [start.clone()], **keys}])
        plain.load_state_dict(ours.torch_state_dict())
        step_together(ours, in_one, plain)
        [expected] = params_of(plain)
        assert (ours.master_weight(param) - expected).norm() <= 0.03 * (expected - start).norm()
    assert_same(*(each.torch_state_dict()["state"] for each in (ours, in_one)))

    resumed = FusedMuon([{"params": [param.clone()], **keys}], **options)
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    step_together(ours, resumed)
    assert_same(resumed, ours)


def all_layouts(device, dtype=torch.float32):
    pairs = [laid_out(name, device, dtype) for name in LAYOUTS]
    return [{"params": [param], **keys} for param, keys in pairs]


def copies_of(groups):
    return [{**group, "params": [param.clone() for param in group["params"]]} for group in groups]


@pytest.mark.usefixtures("offloading")
def test_offload_changes_no_bit(device, compute):
    groups, options = all_layouts(device, torch.bfloat16), MODES["master-int8"][1]
    offloaded = FusedMuon(copies_of(groups), offload={"compute": compute}, **options)
    resident = FusedMuon(groups, **options)
    step_together(resident, offloaded, steps=2)
    assert_same(offloaded, resident)


def test_clipping_and_a_skipped_step(device):
    groups = all_layouts(device)
    plain = FusedMuon(copies_of(groups))
    clipping = FusedMuon(groups, max_grad_norm=0.5, skip_nonfinite=True)
    step_together(clipping, plain)
    for mine, other in zip(*(snapshot(each)["state"] for each in (clipping, plain)), strict=True):
        scaled = mine["momentum_buffer"] * clipping.grad_norm / 0.5
        torch.testing.assert_close(scaled, other["momentum_buffer"])
    before, params_of(clipping)[0].grad[0] = snapshot(clipping), INF
    clipping.step()
    assert_same(clipping, before)


@pytest.mark.cuda
def test_a_graph_replays_every_layout_and_both_forms():
    groups = [*all_layouts("cuda"), {"params": [random((40, 512, 1024), "cuda")], **BATCH}]
    graphed, eager = FusedMuon(copies_of(groups)), FusedMuon(groups)
    step_together(eager, graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(2):
        eager.step()
        graph.replay()
    assert_same(graphed, eager)


@pytest.mark.cuda
def test_a_large_stack_takes_a_bounded_workspace():
    param = torch.zeros(64, 1024, 4096, device="cuda")
    param.grad = torch.randn_like(param)
    optimizer = FusedMuon([{"params": [param], **BATCH}], lr=1.0)
    optimizer.init_state()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 420 << 20
    for matrix, grad in zip(param, param.grad, strict=True):
        assert torch.cosine_similarity(matrix.flatten(), -grad.flatten(), dim=0) > 0.9


BAD_KEYS = [
    ({"matrices": None}, r"\(4, 6, 8\).*two ways.*matrices='batch'.*muon_groups"),
    ({"matrices": "stack"}, "Invalid matrices: 'stack' in group 1"),
    ({"split_sizes": [2, 2]}, r"add up to 4, but parameter 0 of group 1.* 6 rows"),
    ({"split_sizes": [6, 0]}, "split_sizes must be a list of whole numbers from 1"),
    ({"split_sizes": [2.5, 3.5]}, "split_sizes must be a list of whole numbers from 1"),
    ({"split_sizes": 3}, "split_sizes must be a list"),
    ({"split_sizes": "3,3"}, "split_sizes must be a list"),
    ({"ns_coefficients": "quintic"}, "or 'polar_express'"),
    ({"ns_coefficients": []}, "Invalid ns_coefficients"),
    ({"ns_coefficients": [(1, 2, 3), (1, 2)]}, "exactly 3 values"),
    ({"ns_coefficients": (1, 2, INF)}, "finite"),
    ({"ns_coefficients": ("1", "2", "3")}, "numbers"),
    ({"ns_coefficients": [(1, 2, 3)] * 2, "ns_steps": 5}, "ns_steps must be 2"),
]


@pytest.mark.parametrize(("keys", "message"), BAD_KEYS, ids=str)
def test_bad_keys_raise_before_any_write(device, keys, message):
    first, stack = parameters(device, shapes=[(4, 4), (4, 6, 8)])
    with pytest.raises((ValueError, TypeError), match=message):
        FusedMuon([{"params": [first]}, {"params": [stack], **BATCH, **keys}])
    optimizer = FusedMuon([{"params": [first]}, {"params": [stack], **BATCH}])
    step_together(optimizer)
    before, saved = snapshot(optimizer), optimizer.state_dict()
    saved["param_groups"][1].update(keys)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.load_state_dict(saved)
    optimizer.param_groups[1].update(keys)
    give_grads([first, stack])
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.step()
    assert_same(optimizer, before)


def test_options_as_a_configuration_file_gives_them():
    omegaconf = pytest.importorskip("omegaconf")
    text = """
        matrices: Batch
        split_sizes: [4, 2]
        ns_coefficients: [[3, -4, 2], [2, -1.5, 0.5]]
    """
    clean = {**BATCH, "split_sizes": (4, 2), "ns_coefficients": ((3, -4, 2), (2, -1.5, 0.5))}
    params = parameters(shapes=[(4, 6, 8), (5, 7)])
    optimizers = [
        FusedMuon([{"params": own[:1], **keys}, {"params": own[1:]}], ns_coefficients=name)
        for own, keys, name in (
            (clones(params), omegaconf.OmegaConf.create(text), "Polar-Express"),
            (params, clean, "polar_express"),
        )
    ]
    optimizers[0].load_state_dict(through_a_file(optimizers[0].state_dict()))
    step_together(*optimizers)
    assert_same(*optimizers)
    assert [group["ns_steps"] for group in optimizers[0].param_groups] == [2, 5]


def test_a_list_of_rounds_sets_their_number():
    rounds, params = [(2.0, -1.5, 0.5)] * 7, parameters(shapes=[(5, 7)])
    listed = FusedMuon(clones(params), ns_coefficients=rounds)
    repeated = FusedMuon(params, ns_coefficients=rounds[0], ns_steps=7)
    step_together(listed, repeated)
    assert_same(listed, repeated)
    with pytest.raises(ValueError, match="ns_steps must be 7"):
        FusedMuon(params, ns_coefficients=rounds, ns_steps=5)
