"""Rules that reduce, each compared with its own function in float64."""

import math
import traceback

import pytest
import torch

import rules
from eager import LAYOUTS, SHAPES, check_steps, laid_out
from fused_optim import FusedLAMB, Offload, State, rule
from fused_optim.bench import _rules as restated
from harness import (
    INF,
    ISAS,
    NAN,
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
from models import train, twins

pytestmark = pytest.mark.compiler


def of_every_layout(device, dtype=torch.float32):
    permuted = [laid_out(random(shape, device, dtype), order) for shape, order in LAYOUTS]
    sliced = torch.nn.Parameter(random((20, 30), device, dtype)[::2, 1:])
    return [*parameters(device, dtype, SHAPES), *permuted, sliced]


def check(params, **options):
    optimizer = rules.EveryReduction(params, **options)
    tolerance = 1e-13 if params[0].dtype == torch.float64 else 2e-6
    check_steps(optimizer, rules.every_reduction, rules.SIDES, tolerance=tolerance)
    return optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_shape_and_layout(device, dtype):
    check(of_every_layout(device, dtype))


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("coded", ["int8", "int4"])
def test_offloaded_in_pieces_with_masters_and_coded_state(offloading, compute, gradients, coded):
    offload = Offload(gradients=gradients, compute=compute)
    optimizer = check(
        of_every_layout(offloading, torch.bfloat16), offload=offload, state_dtype=coded
    )
    assert optimizer.memory_report()["by_device"].keys() == {"cpu"}


def test_only_ordinary_state_is_narrow(device):
    params = of_every_layout(device, torch.bfloat16)
    optimizer = check(params, master_weights=True, state_dtype="int8")
    entry = optimizer.state[params[SHAPES.index((130, 264))]]
    assert "mean_q8v1" in entry
    assert {entry[name].dtype for name in ("exact", "row", "column", "peak")} == {torch.float32}
    assert optimizer.state[params[2]].keys().isdisjoint(["row", "column"])  # a vector uses neither

    resumed = rules.EveryReduction(clones(params), master_weights=True, state_dtype="int8")
    resumed.load_state_dict(through_a_file(optimizer.state_dict(), "cpu"))
    step_together(optimizer, resumed)
    assert_same(resumed, optimizer)


def test_the_same_bits_at_any_thread_count_and_in_any_instruction_set(monkeypatch):
    params = parameters(shapes=[(700, 4200), (40000, 3, 3), (300001,)])
    optimizers = [rules.EveryReduction(clones(params), num_threads=count) for count in (1, 3, 2)]
    give_grads(params)
    for optimizer, isa in zip(optimizers, [ISAS[0], ISAS[0], ISAS[-1]], strict=True):
        monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", isa)
        for own, param in zip(params_of(optimizer), params, strict=True):
            own.grad = param.grad
        optimizer.step()
        assert_same(optimizer, optimizers[0])


def sums(p, g, whole, rows, columns, size, most):
    return p, g.sum(), g.sum(-1, keepdim=True), g.sum(-2, keepdim=True), g.norm(), g.amax()


_SUMS = dict(zip("abcde", ["scalar", "rows", "columns", "scalar", "scalar"], strict=True))


@pytest.fixture(scope="module")
def sums_of():
    cls = rule(state={name: State(shape=shape) for name, shape in _SUMS.items()})(sums)

    def take(grad):
        (param := torch.zeros_like(grad)).grad = grad
        (optimizer := cls([param])).step()
        return [optimizer.state[param][name].cpu() for name in _SUMS]

    return take


def test_sums_lose_nothing_and_norms_do_not_overflow(sums_of, device):
    grad = torch.ones(1000, 1000, device=device)
    grad[0, 0], grad[0, -1], grad[-1, 0], grad[-1, -1] = 1e9, -1e9, -1e9, 1e9
    whole, rows, columns, *_ = sums_of(grad)
    assert (whole, rows[0], rows[1], columns[0, -1]) == (1e6 - 4, 998, 1000, 998)
    assert sums_of(torch.full((20, 20), 1e30, device=device))[3] == pytest.approx(2e31)


def test_a_maximum_may_be_negative_and_a_nan_spreads_as_in_torch(sums_of, device):
    grad = -1 - torch.rand(33, 70, device=device)
    assert sums_of(grad)[4] == grad.max().cpu()
    grad[5, 69] = NAN
    assert_same(
        [each.isnan() for each in sums_of(grad)], [s.isnan() for s in sums(0, grad, *"abcde")[1:]]
    )


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0), (0, 3, 4), (2, 0, 4)], ids=str)
def test_the_sums_of_nothing(sums_of, device, shape):
    grad = torch.zeros(shape, device=device)
    expected = [grad.sum(), grad.sum(-1, keepdim=True), grad.sum(-2, keepdim=True), grad.norm()]
    assert_same(sums_of(grad), [*expected, torch.tensor(-INF)])


def spellings(p, g):
    norms = torch.linalg.vector_norm(g, 1) + g.norm(p=INF) + torch.norm(g, 3) + g.norm("fro")
    scale = max(1.0, g.max().item()) / math.sqrt(p.numel()) if p.numel() > 100 else g.min()
    if len(p.shape) == 2:
        g = g - torch.mean(g, 0, True) + g.sum(dim=[1], keepdim=True) / g.shape[1]
    elif p.dim() > 2:
        g = g / g.norm(dim=(-2, -1), keepdim=True) * (g > 0).sum(-1, keepdim=True) / g.size(-2)
    return p - g * scale + 1 / norms + g.amin(-1, keepdim=True).expand_as(p).mean()


def test_torchs_spellings(device):
    optimizer = rule()(spellings)(parameters(device, shapes=[(), (120,), (7, 9), (3, 8, 6)]))
    check_steps(optimizer, spellings, {})


def test_a_step_without_a_rate_on_zero_gradients_leaves_the_weights(device):
    optimizer = rule()(lambda p, g, *, lr: p - lr * g / g.norm())(params := parameters(device), 0.0)
    before = clones(params)
    give_grads(params, 0.0)
    optimizer.step()
    assert_same(params, before)
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert all(param.isnan().all() for param in params)


def test_clipping_and_skipping(device):
    params = parameters(device, shapes=[(40, 48), (9,)])
    ours = rules.EveryReduction(params, max_grad_norm=0.5, skip_nonfinite=True, maximize=True)
    plain = rules.EveryReduction(clones(params))
    give_grads(params)
    ours.step()
    for own, param in zip(params_of(plain), params, strict=True):
        own.grad = param.grad * -0.5 / ours.grad_norm
    plain.step()
    torch.testing.assert_close(snapshot(ours), snapshot(plain))
    before, params[1].grad[0] = snapshot(ours), INF
    ours.step()
    assert_same(ours, before)


@pytest.mark.cublas
def test_stepping_in_backward(device, small_buckets):
    models = twins(device)
    plain, early = (rules.EveryReduction(model.parameters(), lr=1e-4) for model in models)
    train(models[0], plain)
    train(models[1], early, in_backward=True)
    assert_same(early, plain)


@pytest.mark.cuda
def test_a_graph_replays_it():
    params = parameters("cuda", shapes=SHAPES)
    eager, graphed = rules.EveryReduction(params), rules.EveryReduction(clones(params))
    step_together(eager, graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(2):
        eager.step()
        graph.replay()
    assert_same(graphed, eager)


def cost(cls, **options):
    report = cls(parameters(shapes=[(64, 64)]), **options).cost_report()
    return report["passes"], report["bytes_per_element"]


@pytest.mark.parametrize(
    ("function", "passes", "size"),
    [
        (lambda p, g: p - g / p.numel(), 1, 12),
        (lambda p, g: p - g / g.norm() * p.norm() + g.mean(-1, keepdim=True), 2, 20),
        (lambda p, g: p - g / (g - g.mean()).norm(), 3, 20),
        # The mean of the rows' sums is a third link in one chain, but costs no pass.
        (
            lambda p, g: p - (g * g.sum(-1, keepdim=True).mean()).norm() * (p - p.mean()).norm(),
            3,
            24,
        ),
    ],
)
def test_the_fewest_passes(function, passes, size):
    assert cost(rule()(function)) == (passes, size)


def test_a_sum_that_only_the_state_needs_joins_the_update(device):
    def function(p, g, size):
        return p - g, (p - g).norm()

    cls = rule(states := {"size": State(shape="scalar")})(function)
    assert cost(cls) == (1, 12)
    check_steps(cls(parameters(device)), function, states)


def test_lamb_as_a_rule_costs_and_gives_what_the_built_in_one_does(device):
    assert cost(restated.LambRule) == cost(FusedLAMB, max_grad_norm=None) == (2, 40)
    params = parameters(device, shapes=SHAPES)
    built_in, traced = FusedLAMB(params, max_grad_norm=None), restated.LambRule(clones(params))
    step_together(built_in, traced, steps=3)
    torch.testing.assert_close(snapshot(traced), snapshot(built_in))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p, g: p - g.median(), "`median`"),
        (lambda p, g: p - torch.max(g, 0), "`max`.*use amax"),
        (lambda p, g: p - g.sum(dtype=torch.float64), "`sum` with these arguments"),
        (lambda p, g: p - g.norm(p="nuc"), "constant number"),
        (lambda p, g: p - g.sum(-3, keepdim=True), "dimension -3"),
        (lambda p, g: p - g.sum(-2), "keepdim=True"),
        (lambda p, g: p - g.item(), "reduce the whole tensor first"),
        (lambda p, g: p if g.sum(-2, keepdim=True) > 0 else g, "branching on a tensor"),
        (lambda p, g: p - g.T, "`T`"),
    ],
)
def test_what_cannot_be_traced_raises_at_the_users_line(body, message):
    def function(p, g):
        return body(p, g) + g.sum(-2, keepdim=True)

    with pytest.raises(TypeError, match=message) as caught:
        rule()(function)
    lines = [
        frame.lineno for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__
    ]
    assert lines[-1] == body.__code__.co_firstlineno


def test_bad_states():
    with pytest.raises(TypeError, match="each of the elements as the state 'r'"):
        rule(state={"r": State(shape="Rows")})(lambda p, g, r: (p, r + g))
    with pytest.raises(ValueError, match="'rows', 'columns', 'scalar'"):
        State(shape="row")
    with pytest.raises(TypeError, match="True or False"):
        State(exact="false")


def test_parameters_that_a_rule_cannot_take():
    cls = rule()(lambda p, g: p - g.mean(-2, keepdim=True))
    with pytest.raises(ValueError, match=r"parameter 1 of group 0 has shape \(9,\).*dimension -2"):
        cls(parameters(shapes=[(3, 3), (9,)]))
    with pytest.raises(ValueError, match="8 at most"):
        cls(parameters(shapes=[(1,) * 9]))
    with pytest.raises(TypeError, match="complex"):
        cls(parameters(dtype=torch.complex64, shapes=[(3, 3)]))
    with pytest.raises(ValueError, match="keepdim=True"):
        rule()(lambda p, g: p - g.mean(-1))(parameters(shapes=[(3,), (3, 3)]))


@pytest.mark.parametrize("offload", [None, "state"])
def test_a_reduction_over_all_dimensions_but_the_first(offloading, offload):
    params = parameters(offloading, shapes=[*SHAPES, (1, 4, 3, 3), (130, 70, 3, 3)])
    params.append(laid_out(torch.randn(9, 40, 3, 5).to(offloading), (0, 2, 3, 1)))
    check_steps(rules.ClippedFilters(params, offload=offload), rules.clipped_filters, {})


def test_what_cannot_go_with_a_reduction_over_all_dimensions_but_the_first():
    with pytest.raises(ValueError, match="contiguous or channels_last"):
        rules.ClippedFilters([laid_out(torch.randn(3, 4, 5, 6), (1, 0, 2, 3))])
    with pytest.raises(TypeError, match="a rule cannot"):
        rule()(lambda p, g: p - g.sum((1, 2, 3), keepdim=True) - g.sum(-1, keepdim=True))
