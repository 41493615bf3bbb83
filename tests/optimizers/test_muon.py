"""FusedMuon, beside torch.optim.Muon."""

import copy

import pytest
import torch

import reference
from fused_optim import FusedAdamW, FusedMuon, FusedSGD
from harness import (
    INF,
    MODES,
    assert_converted,
    assert_rounds_to,
    assert_same,
    clones,
    exact,
    give_grads,
    largest,
    parameters,
    params_of,
    random,
    snapshot,
    step_together,
    through_a_file,
)

SHAPES = [(64, 96), (96, 64), (64, 96), (33, 17), (48, 48), (1, 9), (9, 1), (33, 17)]


def assert_moved_alike(ours, theirs, start):
    """bfloat16 products, summed in another order, differ by a few ulps that the iteration grows."""
    for a, b, origin in zip(params_of(ours), params_of(theirs), start, strict=True):
        a, b, origin = (tensor.detach().cpu().double() for tensor in (a, b, origin))
        assert (a - b).norm() <= 0.03 * (b - origin).norm()


def multiplying(**options):
    return pytest.param(options, marks=pytest.mark.cublas)


@pytest.mark.parametrize(
    "options",
    [
        multiplying(),
        multiplying(nesterov=False, momentum=0.5, weight_decay=0.0),
        multiplying(adjust_lr_fn="match_rms_adamw", ns_steps=2, ns_coefficients=(2.0, -1.5, 0.5)),
        {"adjust_lr_fn": "original", "ns_steps": 0, "eps": 100.0},
    ],
)
def test_torchs_results(backend, options):
    start = parameters(backend, shapes=SHAPES)
    ours = FusedMuon(clones(start), lr=0.02, **options)
    theirs = torch.optim.Muon(clones(start), lr=0.02, **options)
    step_together(ours, theirs, steps=3)
    assert_moved_alike(ours, theirs, start)
    for a, b in zip(params_of(ours), params_of(theirs), strict=True):
        assert_same(a.grad, b.grad)
        torch.testing.assert_close(
            *(o.state[p]["momentum_buffer"] for o, p in ((ours, a), (theirs, b)))
        )


@pytest.mark.cublas
def test_the_direction_is_the_polynomial_of_the_singular_values(device):
    param = torch.zeros(40, 70, device=device)
    param.grad = random(param.shape, device)
    FusedMuon([param], lr=1.0).step()
    u, s, vh = torch.linalg.svd(param.grad.cpu().double(), full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    assert (param.cpu() + u * s @ vh).norm() < 0.03 * s.norm()


@pytest.mark.cublas
def test_layouts_dtypes_groups_and_empty_matrices(device):
    start = [random((30, 50), device).T, random((40, 40), device).T, random((60, 60), device)[::2]]
    start += [random((20, 30), device, torch.float64), random((50, 30), device)]

    def groups(params):
        return [{"params": params[:4]}, {"params": params[4:], "lr": 0.1, "ns_steps": 2}]

    theirs = torch.optim.Muon(groups([p.contiguous().clone() for p in start]), lr=0.02)
    origins = clones(start)
    ours = FusedMuon(groups(start), lr=0.02)
    step_together(ours, theirs, steps=2)
    assert_moved_alike(ours, theirs, origins)
    ours.add_param_group({"params": parameters(device, shapes=[(0, 3), (3, 0)])})
    step_together(ours)
    assert ours.state[params_of(ours)[-1]]["step"] == 1


# With no rounds, or with one that only doubles, a step is exact but for its bfloat16 direction.
@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"ns_steps": 0}, 1),
        pytest.param({"ns_steps": 1, "ns_coefficients": (2, 0, 0)}, 2, marks=pytest.mark.cublas),
    ],
)
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_the_momentum_and_the_move_of_every_element(backend, options, factor, nesterov, adjust):
    params = parameters(backend, shapes=[(64, 96), (131, 67), (1, 9), (9, 1)])
    options = {**options, "nesterov": nesterov, "adjust_lr_fn": adjust, "max_grad_norm": 50.0}
    optimizer = FusedMuon(
        params, lr=0.5, weight_decay=0.25, momentum=0.75, maximize=True, **options
    )
    means = [0] * len(params)
    for _ in range(3):
        before = [exact(param) for param in params]
        step_together(optimizer)
        clip = reference.clip_factor([exact(param.grad) for param in params], 50.0)
        for at, param in enumerate(params):
            grad, (rows, columns) = -clip * exact(param.grad), param.shape
            means[at] = 0.75 * means[at] + 0.25 * grad
            assert_rounds_to(optimizer.state[param]["momentum_buffer"], means[at], largest(grad))
            direction = 0.75 * means[at] + 0.25 * grad if nesterov else means[at]
            gain = 0.2 * max(rows, columns) ** 0.5 if adjust else max(1, rows / columns) ** 0.5
            expected = 0.5 * gain * factor * direction / direction.norm()
            # The direction, its norm and their quotient are each rounded to bfloat16.
            moved = (1 - 0.5 * 0.25) * before[at] - exact(param)
            torch.testing.assert_close(moved, expected, rtol=3 * 2**-8, atol=1e-6)


@pytest.mark.cublas
def test_every_format_is_float32_muon_with_one_rounding(mode, device):
    """Each step starts from the narrow optimizer's weights and momentum, so no error builds up."""
    dtype, options = MODES[mode]
    options = {"master_weights": False, "lr": 0.1, **options}
    ours = FusedMuon(params := parameters(device, dtype, [(64, 96), (5, 7)]), **options)
    for _ in range(3):
        plain = FusedMuon([ours.master_weight(param) for param in params])
        plain.load_state_dict(ours.torch_state_dict())
        step_together(ours, plain)
        rounding = 0 if options["master_weights"] or dtype == torch.float32 else 2**-7
        weights = [ours.master_weight(param) for param in params]
        torch.testing.assert_close(weights, params_of(plain), rtol=rounding, atol=0)
        states = [each.torch_state_dict("cpu")["state"] for each in (ours, plain)]
        assert_converted(*states, ours.defaults.get("state_dtype"), is_at_random=True)
    resumed = FusedMuon(clones(params), **options)
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    step_together(ours, resumed)
    assert_same(resumed, ours)


@pytest.mark.parametrize("mark", [{"use_muon": False}, {"use_fallback": True}])
@pytest.mark.cublas
def test_marked_groups_get_adamw(device, mark):
    matrices, others = parameters(device, shapes=SHAPES[:2]), parameters(device)
    both = FusedMuon([{"params": matrices}, {"params": others, **mark}], lr=0.02)
    muon = FusedMuon(clones(matrices), lr=0.02)
    adamw = FusedAdamW(clones(others), 1e-3, (0.9, 0.95), 1e-8, 0.1)
    for _ in range(2):
        step_together(both)
        for param, model in zip(params_of(muon) + params_of(adamw), params_of(both), strict=True):
            param.grad = model.grad
        muon.step()
        adamw.step()
        both.load_state_dict(through_a_file(both.state_dict()))
    assert_same(snapshot(both), {k: snapshot(muon)[k] + v for k, v in snapshot(adamw).items()})
    assert "betas" not in both.defaults.keys() | both.param_groups[0].keys()
    assert both.torch_state_dict()["state"][2].keys() == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.cublas
def test_clipping_spans_both_kinds_and_a_skipped_step_changes_nothing(device):
    def make(params, **options):
        return FusedMuon(
            [{"params": params[:1]}, {"params": params[1:], "use_muon": False}], **options
        )

    params = parameters(device)
    fused, plain = make(params, max_grad_norm=0.5, skip_nonfinite=True), make(clones(params))
    step_together(fused)
    for param, model in zip(params_of(plain), params, strict=True):
        param.grad = model.grad.clone()
    torch.testing.assert_close(
        fused.grad_norm, torch.nn.utils.clip_grad_norm_(params_of(plain), 0.5)
    )
    plain.step()
    torch.testing.assert_close(snapshot(fused)["state"], snapshot(plain)["state"])
    before, params[1].grad[0] = snapshot(fused), INF
    fused.step()
    assert fused.step_skipped
    assert_same(fused, before)


@pytest.mark.cublas
def test_zero_gradients_and_zero_learning_rate(device):
    optimizer = FusedMuon(params := parameters(device, shapes=SHAPES), weight_decay=0.0)
    before = snapshot(optimizer)["weights"]
    give_grads(params, scale=0.0)
    optimizer.step()
    optimizer.param_groups[0].update(lr=0.0, weight_decay=0.1)
    step_together(optimizer)
    assert_same(snapshot(optimizer)["weights"], before)


@pytest.mark.cublas
def test_checkpoints_go_to_torch_and_back(device):
    theirs = torch.optim.Muon(parameters(device, shapes=SHAPES), lr=0.02, momentum=0.8)
    step_together(theirs, steps=2)
    ours = FusedMuon(clones(params_of(theirs)))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    back = torch.optim.Muon(clones(params_of(theirs)))
    back.load_state_dict(copy.deepcopy(ours.state_dict()))
    start = clones(params_of(theirs))
    step_together(theirs, ours, back)
    assert_moved_alike(ours, theirs, start)
    assert_same(params_of(back), params_of(theirs))


def test_checkpoints_of_other_kinds_are_refused():
    params = parameters(shapes=SHAPES[:1])
    muon, marked = FusedMuon(params), FusedMuon([{"params": params, "use_muon": False}])
    sgd = FusedSGD(params, momentum=0.9)
    step_together(muon, marked, sgd)
    for source, target in ((muon, marked), (marked, muon), (sgd, muon), (muon, sgd)):
        with pytest.raises(ValueError, match="group 0"):
            target.load_state_dict(source.state_dict())


def test_a_parameter_that_is_no_matrix_names_the_fix():
    with pytest.raises(
        ValueError, match=r"parameter 1 of group 0 has shape \(1100,\).*use_muon=False"
    ):
        FusedMuon(parameters())
    optimizer = FusedMuon(params := parameters(shapes=[(4, 4)]))
    step_together(optimizer)
    params[0].data = params[0].data.flatten()
    with pytest.raises(ValueError, match="use_muon=False"):
        step_together(optimizer)


@pytest.mark.parametrize(
    "options",
    [
        {"ns_steps": 100},
        {"ns_steps": 2.5},
        {"ns_coefficients": (1.0, 2.0)},
        {"adjust_lr_fn": "other"},
        {"momentum": -1.0},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FusedMuon(parameters(shapes=SHAPES), **options)


@pytest.mark.cuda
@pytest.mark.cublas
def test_many_large_matrices_take_a_bounded_workspace():
    start = [torch.randn(1024, 4096, device="cuda") for _ in range(45)]
    ours, theirs = FusedMuon(clones(start)), torch.optim.Muon(clones(start))
    for a, b in zip(params_of(ours), params_of(theirs), strict=True):
        a.grad = b.grad = torch.randn_like(a)
    theirs.step()
    torch.cuda.reset_peak_memory_stats()
    ours.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 420 << 20
    for a, b, origin in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert (a - b).norm() <= 0.03 * (b - origin).norm()


@pytest.mark.cuda
@pytest.mark.cublas
def test_a_graph_replays_it_from_its_side_stream():
    params = parameters("cuda", shapes=SHAPES)
    eager, graphed = FusedMuon(params), FusedMuon(clones(params))
    step_together(eager, graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(2):
        eager.step()
        graph.replay()
    assert_same(graphed, eager)
