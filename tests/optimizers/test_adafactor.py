"""FusedAdafactor, beside torch's and transformers' in float64."""

import copy

import pytest
import torch

from eager import LAYOUTS, SHAPES, assert_near, laid_out
from fused_optim import FusedAdafactor, FusedAdamW, Offload
from fused_optim.bench._rules import AdafactorRule
from harness import (
    INF,
    ISAS,
    assert_same,
    clones,
    exact,
    give_grads,
    parameters,
    params_of,
    random,
    snapshot,
    step_together,
    through_a_file,
)

AS_TRANSFORMERS = {"scale_parameter": False, "relative_step": False}
FLOAT32_EPS = (torch.finfo(torch.float32).eps, 1e-3)


def of_every_layout(device, dtype=torch.float32):
    permuted = [laid_out(random(shape, device, dtype), order) for shape, order in LAYOUTS]
    return [*parameters(device, dtype, SHAPES), *permuted]


def in_float64(params):
    return [torch.nn.Parameter(exact(param)) for param in params]


def assert_follows(ours, theirs, scales=(1.0, 1e-8, 30.0), tolerance=1e-6):
    """The tiny gradients meet eps, and the large ones the clipping of the update."""
    for scale in scales:
        give_grads(params_of(ours), scale)
        for param, model in zip(params_of(theirs), params_of(ours), strict=True):
            param.grad = model.grad.to(param)
        ours.step()
        theirs.step()
        for param, model in zip(params_of(ours), params_of(theirs), strict=True):
            assert_near(ours.master_weight(param), model.detach(), tolerance)


def assert_follows_torch(params, **options):
    own = {key: options.pop(key) for key in ("offload", "master_weights") if key in options}
    ours = FusedAdafactor(params, **own, **options)
    theirs = torch.optim.Adafactor(in_float64(params), **{"eps": FLOAT32_EPS, **options})
    assert_follows(ours, theirs, scales=(1e-8, 1.0, 30.0))
    torch.testing.assert_close(
        ours.torch_state_dict("cpu")["state"],
        theirs.state_dict()["state"],
        check_dtype=False,
        rtol=1e-6,
        atol=0,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "lr": 0.6,
            "beta2_decay": -0.5,
            "eps": (1e-2, 2.0),
            "d": 1.5,
            "weight_decay": 0.1,
            "maximize": True,
        },
    ],
    ids=["defaults", "others"],
)
def test_torchs_results_in_every_shape_and_layout(backend, options):
    assert_follows_torch(of_every_layout(backend), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_masters_follow_float32(backend, dtype):
    assert_follows_torch(of_every_layout(backend, dtype), master_weights=True)


@pytest.mark.parametrize("gradients", [False, True])
def test_offloaded_in_pieces(offloading, compute, gradients):
    offload = Offload(gradients=gradients, compute=compute)
    assert_follows_torch(
        of_every_layout(offloading, torch.bfloat16), offload=offload, master_weights=True
    )


def test_float64_and_misaligned_gradients(device):
    params = of_every_layout(device, torch.float64)
    assert_follows(
        FusedAdafactor(params), torch.optim.Adafactor(in_float64(params)), tolerance=1e-14
    )
    ours, aligned = (
        FusedAdafactor(params := parameters(device, shapes=[(200, 520)])),
        FusedAdafactor(clones(params)),
    )
    params[0].grad = random(200 * 520 + 1, device)[1:].view(200, 520)
    params_of(aligned)[0].grad = params[0].grad.clone()
    ours.step()
    aligned.step()
    torch.testing.assert_close(snapshot(ours), snapshot(aligned), rtol=2e-7, atol=0)


@pytest.mark.parametrize("options", [{"master_weights": False}, {"stochastic_rounding": True}])
def test_the_default_eps_of_16_bit_weights_is_that_of_float32(options):
    params = parameters(dtype=torch.bfloat16)
    eps = (torch.finfo(torch.float32).eps, 1e-3)
    implied, given = (
        FusedAdafactor(params, **options),
        FusedAdafactor(clones(params), eps=eps, **options),
    )
    give_grads(params, 1e-3)
    for param, model in zip(params_of(given), params, strict=True):
        param.grad = model.grad
    implied.step()
    given.step()
    assert_same(implied, given)


@pytest.mark.parametrize(
    "options",
    [{}, {"eps": (1e-4, 1e-3), "clip_threshold": 1.2, "decay_rate": -0.6, "weight_decay": 0.1}],
    ids=["defaults", "others"],
)
def test_transformers_results(device, options):
    theirs = pytest.importorskip("transformers.optimization").Adafactor
    params, options = (
        of_every_layout(device),
        {"lr": 0.02, "warmup_init": False, **AS_TRANSFORMERS, **options},
    )
    assert_follows(
        FusedAdafactor(params, **options), theirs(in_float64(params), **options), (1e-8, 1.0, 30.0)
    )


def test_checkpoints_come_from_torch_and_go_back(device):
    theirs = torch.optim.Adafactor(params := of_every_layout(device), lr=0.1, d=2.0, foreach=False)
    step_together(theirs, steps=2)
    (ours := FusedAdafactor(clones(params))).load_state_dict(
        through_a_file(theirs.state_dict(), "cpu")
    )
    assert_same(ours, theirs)
    assert_follows(ours, theirs, scales=[1.0])
    for saved in (ours.state_dict(), ours.torch_state_dict()):
        (back := torch.optim.Adafactor(clones(params_of(ours)))).load_state_dict(
            through_a_file(saved)
        )
        assert_follows(copy.deepcopy(ours), back, scales=[1.0])


@pytest.mark.parametrize("form", [{}, AS_TRANSFORMERS], ids=["torch", "transformers"])
def test_the_standard_recipe_resumes_exactly_with_almost_no_state(device, form):
    options = {"stochastic_rounding": True, "max_grad_norm": 1.0}
    params = parameters(device, torch.bfloat16, [(512, 640), (640,)])
    step_together(unbroken := FusedAdafactor(params, **options, **form), steps=2)
    assert unbroken.memory_report()["bytes_per_element"] < 0.03
    assert unbroken.cost_report()["bytes_per_element"] == pytest.approx(14, abs=0.05)
    (resumed := FusedAdafactor(clones(params), **options, **form)).load_state_dict(
        through_a_file(unbroken.state_dict())
    )
    step_together(unbroken, resumed, steps=2)
    assert_same(resumed, unbroken)


def test_the_same_bits_at_any_thread_count_and_in_any_instruction_set(monkeypatch):
    params, results = parameters(shapes=[(700, 4200), (40000, 3, 3), (300001,)]), []
    give_grads(params)
    for isa, threads in [(ISAS[0], 1), *((isa, 3) for isa in ISAS)]:
        monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", isa)
        results.append(optimizer := FusedAdafactor(clones(params), num_threads=threads))
        for own, param in zip(params_of(optimizer), params, strict=True):
            own.grad = param.grad
        optimizer.step()
        assert_same(optimizer, results[0])


def test_empty_tensors_zero_gradients_skipped_steps_and_no_rate(device):
    params = parameters(device, shapes=[(0, 4), (9, 8), (4, 0), (0,), (7,), (0, 2, 2)])
    optimizer, weights = FusedAdafactor(params, skip_nonfinite=True), clones(params)
    give_grads(params, 0.0)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.0
    step_together(optimizer)
    assert_same(params, weights)
    assert all(t.isfinite().all() for entry in optimizer.state.values() for t in entry.values())
    optimizer.param_groups[0]["lr"], before, params[4].grad[0] = 0.1, snapshot(optimizer), INF
    optimizer.step()
    assert_same(optimizer, before)


@pytest.mark.cuda
def test_more_tensors_than_a_launch_holds():
    assert_follows_torch(parameters("cuda", shapes=[(130, 264), (5,), (3, 2, 2)] * 450))


@pytest.mark.cuda
def test_a_graph_replays_it_and_a_step_needs_little_memory():
    params = parameters("cuda", torch.bfloat16, [(4096, 4096), (4096,)])
    rate = torch.tensor(0.01, device="cuda")
    eager, graphed = (
        FusedAdafactor(p, rate, stochastic_rounding=True) for p in (params, clones(params))
    )
    step_together(eager, graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    rate.fill_(0.02)
    torch.cuda.reset_peak_memory_stats()
    # The allocator may answer a request with a larger block that an earlier test has left.
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    eager.step()
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < params[0].nbytes / 16
    graph.replay()
    assert_same(graphed, eager)


@pytest.mark.compiler
def test_a_rule_can_restate_it(device):
    built_in, traced = (
        FusedAdafactor(params := of_every_layout(device)),
        AdafactorRule(clones(params)),
    )
    assert traced.cost_report() == built_in.cost_report()
    step_together(built_in, traced, steps=3)
    torch.testing.assert_close(snapshot(traced), snapshot(built_in))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta2_decay": 0.8}, "at most 0"),
        ({"d": 0.5}, "at least 1"),
        ({"eps": 1e-8}, "a pair"),
        ({"eps": [-1, 1]}, "epsilon1"),
        ({"eps": (None, None)}, "must be a number"),
        ({"relative_step": False}, "turn both off"),
        ({"scale_parameter": "False", "relative_step": "False"}, "True or False"),
        ({"beta1": 0.9}, "no momentum"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FusedAdafactor(parameters(), **options)


def test_what_does_not_fit_is_refused():
    with pytest.raises(TypeError, match="complex"):
        FusedAdafactor(parameters(dtype=torch.complex64))
    step_together(optimizer := FusedAdafactor(parameters()), adam := FusedAdamW(parameters()))
    before, saved = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="cannot load it"):
        optimizer.load_state_dict(adam.state_dict())
    saved["state"][0]["row_var"] = torch.zeros(5)
    with pytest.raises(
        ValueError, match=r"'row_var' of parameter 0.*shape \(5, 7\) needs \(5, 1\)"
    ):
        optimizer.load_state_dict(saved)
    optimizer.state[params_of(optimizer)[0]]["col_var"] = before["state"][0]["col_var"] = (
        torch.zeros(1, 5)
    )
    with pytest.raises(ValueError, match="'col_var' of parameter 0"):
        optimizer.step()
    assert_same(optimizer, before)


def test_a_variance_that_is_nearly_replaced_keeps_its_small_share(backend):
    param = torch.zeros(3, device=backend)
    optimizer = FusedAdafactor([param], beta2_decay=-1e-7)
    for gradient in (1.0, 0.0):
        param.grad = torch.full_like(param, gradient)
        optimizer.step()
    expected = torch.full_like(param, 1 - 2**-1e-7)
    torch.testing.assert_close(optimizer.state[param]["variance"], expected, rtol=1e-6, atol=0)
