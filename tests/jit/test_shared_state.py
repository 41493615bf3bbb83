"""Sums over all parameters, state in the groups, and state that starts as the weights."""

import copy
import math
import pickle

import pytest
import torch

import rules
from eager import check_steps
from fused_optim import State, convert, extras, rule, sum_over_parameters
from fused_optim._jit import nodes, symbol, trace
from harness import (
    NAN,
    assert_same,
    clones,
    give_grads,
    no_waiting,
    parameters,
    params_of,
    step_together,
    through_a_file,
)

pytestmark = pytest.mark.compiler
ONE_ARGUMENT = [
    "abs",
    "acos",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "log",
    "log10",
    "log1p",
    "log2",
    "neg",
    "round",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
]
TWO_ARGUMENTS = ["atan2", "copysign", "fmax", "fmin", "fmod", "hypot", "maximum", "minimum", "pow"]
SHAPES = [(65, 67), (0, 3), (), (17001,)]


def shared_of(optimizer):
    keys = ("reach", "count", "d", "d_numerator")
    return [[float(g[key]) for key in keys if key in g] for g in optimizer.param_groups]


def in_two_groups(params, **options):
    return rules.Spanning([{"params": params[:1], "lr": 0.25}, {"params": params[1:]}], **options)


def test_against_the_function(backend):
    params = parameters(backend, shapes=SHAPES) + parameters(backend, torch.bfloat16)
    check_steps(rules.Spanning(params), rules.spanning, rules.SPANNING, steps=3)


def test_the_sums_span_routes_and_devices(offloading):
    params = parameters(offloading, shapes=SHAPES) + parameters("cpu")
    optimizer = rules.Spanning(params, offload={"gpu_state_bytes": 20000})
    check_steps(optimizer, rules.spanning, rules.SPANNING, steps=3)


def test_the_sums_repeat_at_any_thread_count():
    params = parameters(shapes=[(300, 1001), *SHAPES])
    one, many = (rules.Spanning(clones(params), num_threads=count) for count in (1, 3))
    step_together(one, many, steps=3)
    assert_same(one, many)
    assert shared_of(one) == shared_of(many)


def test_a_total_that_only_the_next_step_uses_costs_no_pass(device):
    states = {"last": State(init=1.0, shape="shared")}

    def lagged(p, g, last):
        return p - g / last, sum_over_parameters(g.abs().sum())

    check_steps(optimizer := rule(states)(lagged)(parameters(device)), lagged, states, steps=3)
    assert optimizer.cost_report()["passes"] == 1


def test_a_parameter_without_a_gradient_has_no_part_in_a_total(device):
    counting = rule({"seen": State(shape="shared")})(
        lambda p, g, seen: (p, sum_over_parameters(p.numel()))
    )
    optimizer = counting(params := parameters(device))
    for chosen, expected in ((params, 1136), (params[:1], 35), ([], 0)):
        optimizer.zero_grad()
        give_grads(chosen)
        optimizer.step()
        assert optimizer.param_groups[0]["seen"] == expected


def test_a_total_within_each_group(offloading):
    @rule({"seen": State(shape="group")})
    def Normalized(p, g, seen):
        own = sum_over_parameters(g.square().sum(), in_group=True)
        return p - g / own.sqrt(), own / sum_over_parameters(g.square().sum())

    params = parameters(offloading, shapes=SHAPES * 2) + parameters("cpu")
    groups = [params[:3], [], params[3:5], params[5:6], params[6:]]
    optimizer = Normalized([{"params": g} for g in groups], offload={"gpu_state_bytes": 20})
    give_grads(params)
    params[5].grad, before = None, {param: param.detach().clone() for param in params}
    optimizer.step()
    trained = [[param for param in group if param.grad is not None] for group in groups]
    squares = [sum(float(param.grad.square().sum()) for param in group) for group in trained]
    for group, own, square in zip(optimizer.param_groups, trained, squares, strict=True):
        assert float(group["seen"]) == pytest.approx(square / sum(squares), rel=1e-5)
        for param in own:
            torch.testing.assert_close(param.detach(), before[param] - param.grad / square**0.5)


def test_every_function_advances_shared_state_as_torch_would(device):
    def function(x):
        ones = [getattr(torch, name)(x) for name in sorted(ONE_ARGUMENT)]
        twos = [getattr(torch, name)(x, x / 3) for name in sorted(TWO_ARGUMENTS)]
        others = [(x + 1).acosh(), x.nan_to_num(), x.bfloat16().type_as(x), x % 0.25]
        return sum((at + 1) * each for at, each in enumerate(ones + twos + others))

    optimizer = rule({"x": State(0.7, shape="shared")})(lambda p, g, x: (p, function(x)))(
        parameters(device)
    )
    step_together(optimizer)
    expected = float(function(torch.tensor(0.7, dtype=torch.float64)))
    assert float(optimizer.param_groups[0]["x"]) == pytest.approx(expected, rel=1e-13)


def test_only_the_numbers_that_the_update_reads_are_limited():
    def reading(count):
        return rule()(lambda p, g, *, many=(1.0,) * 30: p - sum(many[-count:]))

    step_together(optimizer := reading(20)([torch.zeros(1, requires_grad=True)]))
    assert params_of(optimizer)[0] == -20
    with pytest.raises(ValueError, match="may read 20 numbers"):
        reading(21)


@pytest.mark.parametrize("state_dtype", ["float32", "int8", "int4"])
def test_state_that_is_always_bfloat16(device, state_dtype):
    summing = rule({"rough": State(bfloat16=True), "usual": State()})(
        lambda p, g, rough, usual: (p, rough + g, usual + g)
    )
    optimizer = summing(params := parameters(device, shapes=[(65, 67)]), state_dtype=state_dtype)
    expected = torch.zeros_like(params[0], dtype=torch.bfloat16)
    for _ in range(3):
        step_together(optimizer)
        expected = (expected + params[0].grad).bfloat16()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(optimizer.state[params[0]]["rough_bf16v1"], expected)


def test_a_skipped_step_leaves_the_shared_state(device):
    step_together(optimizer := in_two_groups(params := parameters(device), skip_nonfinite=True))
    before = shared_of(optimizer)
    give_grads(params, NAN)
    optimizer.step()
    assert shared_of(optimizer) == before
    step_together(optimizer)
    assert [count for _, count in shared_of(optimizer)] == [0.5, 0.2]


def test_a_new_group_joins_the_shared_state_and_starts_its_own(device):
    step_together(optimizer := rules.Spanning(parameters(device)), steps=2)
    optimizer.add_param_group({"params": parameters(device)})
    step_together(optimizer)
    (reach, first), (same, second) = shared_of(optimizer)
    assert (same, first, second) == (reach, pytest.approx(0.3), 0.1)


def test_state_starts_as_its_own_groups_option():
    cls = rule({"r": State("r0", shape="group")})(lambda p, g, r, *, r0=1.0: (p - r, r))
    optimizer = cls([{"params": parameters()}, {"params": parameters(), "r0": 5.0}])
    optimizer.add_param_group({"params": parameters(), "r0": 7.0})
    assert [group["r"] for group in optimizer.param_groups] == [1, 5, 7]
    convert(optimizer, r0=2.0).add_param_group({"params": parameters()})
    assert [group["r"] for group in optimizer.param_groups] == [2, 5, 7, 2]


def test_state_that_starts_as_the_weights_is_never_rounded():
    optimizer = rules.Spanning(params := parameters(shapes=[(65, 67)]), state_dtype="int8")
    start = params[0].detach().clone()
    step_together(optimizer, steps=2)
    assert_same(optimizer.state_of(params[0])["start"], start)


def test_a_logged_value_does_not_change_afterwards(device):
    optimizer, log = rules.Spanning(parameters(device)), []
    for _ in range(3):
        step_together(optimizer)
        log.append(optimizer.param_groups[0]["count"])
    assert list(map(float, log)) == pytest.approx([0.1, 0.2, 0.3])


@pytest.mark.parametrize("way", ["file", "pickle", "deepcopy"])
def test_resuming(device, way):
    step_together(unbroken := in_two_groups(parameters(device)), steps=2)
    if way == "file":
        resumed = in_two_groups(clones(params_of(unbroken)))
        resumed.load_state_dict(saved := through_a_file(unbroken.state_dict(), "cpu"))
        assert type(saved["param_groups"][0]["reach"]) is float
    else:
        resumed = (
            pickle.loads(pickle.dumps(unbroken)) if way == "pickle" else copy.deepcopy(unbroken)
        )
    step_together(unbroken, resumed, steps=2)
    assert_same(resumed, unbroken)
    assert shared_of(resumed) == shared_of(unbroken)


def test_state_starts_as_the_weights_of_the_first_update(device):
    optimizer = rules.Spanning(params := parameters(device, torch.bfloat16), skip_nonfinite=True)
    optimizer.init_state()
    give_grads(params, NAN)
    optimizer.step()
    for param in params:  # as when the weights are loaded after the optimizer is made
        optimizer.set_master_weight(param, torch.full_like(param, 1.001, dtype=torch.float32))
    step_together(optimizer, steps=2)
    for param in params:
        assert (optimizer.state_of(param)["start"] == torch.tensor(1.001)).all()


def test_groups_must_agree_on_what_the_shared_state_depends_on():
    step_together(optimizer := in_two_groups(parameters()))
    optimizer.param_groups[1]["beta"] = 0.25
    with pytest.raises(ValueError, match=r"group 1 has beta=0\.25.*one value"):
        optimizer.step()
    assert all(entry["step"] == 1 for entry in optimizer.state.values())


def test_step_in_backward_refuses_a_total():
    with (
        pytest.raises(RuntimeError, match="sum over all parameters"),
        rules.Spanning(parameters()).step_in_backward(),
    ):
        pass


SHARED, GROUP = State(shape="shared"), State(shape="group")


@pytest.mark.parametrize(
    ("states", "function", "message"),
    [
        ({"d": SHARED}, lambda p, g, d: (p, g.sum()), "not one parameter's"),
        ({"d": SHARED}, lambda p, g, d, *, step: (p, d + step), "To count the steps"),
        ({"d": SHARED}, lambda p, g, d: (p, d + 1 if p.numel() > 3 else d), "not one parameter's"),
        ({"d": SHARED}, lambda p, g, d: (p, d + p.ndim), "in one way"),
        ({"d": SHARED, "e": GROUP}, lambda p, g, d, e: (p, d + e, e), "one group's"),
        (
            {"d": SHARED},
            lambda p, g, d: (p, sum_over_parameters(g.sum(), in_group=True)),
            "sum over one group",
        ),
        ({}, lambda p, g: p - g.bfloat16().sum(), "convert the rounded values back"),
        ({}, lambda p, g: p - sum_over_parameters(g), "reduce the whole tensor"),
        ({}, lambda p, g: p - (sum_over_parameters(g.sum()) if p.ndim else 0), "as often"),
        ({"maximize": SHARED}, lambda p, g, maximize: (p, maximize), "cannot be named"),
        ({"d": State("d1", shape="shared")}, lambda p, g, d, *, d0=1: (p, d), "init='d1'"),
    ],
)
def test_what_cannot_be_shared(states, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rule(states)(function)


@pytest.mark.parametrize(
    "options",
    [
        {"init": "weights"},
        {"init": "param", "shape": "rows"},
        {"init": "param", "nonnegative": True},
    ],
)
def test_a_start_that_a_state_cannot_have(options):
    with pytest.raises((TypeError, ValueError), match="init"):
        State(**options)


def test_none_as_a_default(device):
    @rule()
    def Clipped(p, g, *, limit=None):
        return p - (g if limit is None else g.clamp(-limit, limit))

    optimizer = Clipped([param := torch.zeros(1, device=device, requires_grad=True)])
    param.grad = torch.full_like(param, 4.0)
    for limit, expected in ((None, -4), (0.5, -4.5), (0.0, -4.5), (None, -8.5)):
        optimizer.param_groups[0]["limit"] = limit
        optimizer.step()
        assert param.item() == expected
    with pytest.raises(ValueError, match="limit must be a number"):
        Clipped([param], limit=math.nan)


def test_a_flag_that_chooses_a_number_is_no_choice_for_each_element():
    def function(p, g, *, flag):
        return p - (g * 2).tanh() if flag else p - (g * 3).tanh()

    results = trace.trace(function, [], {"flag": nodes.Node("flag")}, symbol.Shape(2))
    names = [node.name for node in nodes.reached(results) if node.arguments and node.level]
    assert names == ["mul", "tanh", "sub"]


@pytest.mark.parametrize(
    "spread",
    [
        lambda g: g.std(),
        lambda g: g.var(False),
        lambda g: torch.var(g + 1000, correction=2),
        lambda g: g.std(-1, keepdim=True),
        lambda g: g.var(dim=(-2, -1), unbiased=False, keepdim=True),
    ],
)
def test_std_and_var(device, spread):
    def function(p, g):
        return p - spread(g)

    params = parameters(device, torch.float64, [(65, 67), (3, 4, 5)])
    check_steps(rule()(function)(params), function, {}, tolerance=1e-12)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "make",
    [
        in_two_groups,
        lambda params, **options: extras.ProdigyPlusScheduleFree(
            [{"params": params[:1]}, {"params": params[1:]}], **options
        ),
    ],
    ids=["shared", "in each group"],
)
def test_a_step_never_waits_and_a_graph_replays_it(make):
    params = parameters("cuda", shapes=SHAPES)
    eager, graphed = (make(clones(params), skip_nonfinite=True) for _ in range(2))
    step_together(eager, graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for step in (graph.replay, graphed.step, graph.replay):
        with no_waiting():
            eager.step()
            step()
    graphed.load_state_dict(eager.state_dict())
    eager.step()
    graph.replay()
    assert_same(graphed, eager)
    assert shared_of(graphed) == shared_of(eager)
