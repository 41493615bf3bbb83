"""Optimizers made with @rule."""

import copy
import inspect
import logging
import math
import pickle
from math import exp

import pytest
import torch

import reference
import rules
from fused_optim import FusedAdamW, FusedLion, GradScaler, State, rule
from harness import (
    INF,
    ISAS,
    MODES,
    NAN,
    Kind,
    Trial,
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

ADAMW = Kind("rule", rules.AdamW, reference.adam, {"lr": 0.05, "weight_decay": 0.125}, ())
pytestmark = pytest.mark.compiler
SHAPES = [(65, 67), (0,), (), (17001,)]


def test_adamw_against_the_reference(backend):
    Trial(ADAMW, parameters(backend, shapes=SHAPES), max_grad_norm=0.5, maximize=True).run()


def test_other_dtypes_and_layouts(device):
    params = [random(99, device, dtype) for dtype in (torch.float64, torch.complex64, torch.half)]
    Trial(ADAMW, [*params, random((9, 9), device)[::2].T]).run()


def test_the_same_bits_on_every_device(backend, monkeypatch):
    options = {"stochastic_rounding": True, "state_dtype": "int8"}
    params = parameters("cpu", torch.bfloat16, SHAPES)
    here, there = ADAMW(params, **options), ADAMW(clones(params, backend), **options)
    for _ in range(3):
        give_grads(params)
        for param, model in zip(params_of(there), params, strict=True):
            param.grad = model.grad.to(backend)
        there.step()
        with monkeypatch.context() as patch:
            patch.setenv("FUSED_OPTIM_CPU_ISA", ISAS[-1])
            here.step()
    assert_same(there, here)


def test_every_format_gives_the_built_in_rules_bits(mode, device):
    """Without decay the two do the same arithmetic."""
    dtype, options = MODES[mode]
    params = parameters(device, dtype, SHAPES)
    built_in, traced = (
        FusedLion(params, 0.01, **options),
        rules.Lion(clones(params), 0.01, **options),
    )
    step_together(built_in, traced, steps=3)
    assert_same(traced, built_in)


def test_it_is_an_ordinary_class():
    assert issubclass(rules.AdamW, torch.optim.Optimizer)
    assert (rules.AdamW.__name__, rules.AdamW.__doc__) == ("AdamW", "A docstring.")
    names = list(inspect.signature(rules.AdamW).parameters)
    assert names[:5] == ["params", "lr", "betas", "eps", "weight_decay"]
    assert names[5:] == list(inspect.signature(FusedLion).parameters)[4:]
    with pytest.raises(TypeError, match="'lr'"):
        rules.Descent(parameters())
    with pytest.raises(TypeError, match="momentum"):
        rules.Descent(parameters(), 0.1, momentum=0.9)

    optimizer = rules.AdamW([{"params": parameters(), "betas": [0.5, 0.6]}], max_grad_norm=1.0)
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.6)
    step_together(optimizer)
    resumed = rules.AdamW(clones(params_of(optimizer)), max_grad_norm=1.0)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    others = [resumed, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    step_together(optimizer, *others)
    for other in others:
        assert_same(other, optimizer)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lr": -1}, "learning rate"), ({"eps": NAN}, "eps"), ({"betas": (0.9,)}, "a pair")],
)
def test_bad_hyperparameters(options, message):
    with pytest.raises(ValueError, match=message):
        rules.AdamW(parameters(), **options)


def test_changing_hyperparameters_compiles_nothing(device, caplog):
    trial = Trial(ADAMW, parameters(device))
    trial.run(steps=1)
    caplog.set_level(logging.INFO, "fused_optim")
    for changes in ({"lr": torch.tensor(0.25, device=device)}, {"betas": (0.5, 0.0), "eps": 1.0}):
        trial.groups[0].update(changes)
        trial.optimizer.param_groups[0].update(changes)
        trial.run(steps=1)
    assert not caplog.records


@pytest.mark.cublas
def test_scaling_skipping_and_stepping_in_backward(device):
    models = twins(device)
    plain, early = (rules.AdamW(model.parameters()) for model in models)
    train(models[0], plain)
    train(models[1], early, in_backward=True)
    assert_same(early, plain)

    scaler, before = GradScaler(device), snapshot(plain)
    scaler.scale(sum(p.sum() for p in plain.state) * INF).backward()
    scaler.step(plain)
    assert_same(plain, before)


@pytest.mark.cuda
def test_a_graph_replays_it():
    params = parameters("cuda")
    eager, graphed = rules.AdamW(params), rules.AdamW(clones(params))
    step_together(eager, graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    eager.step()
    graph.replay()
    assert_same(graphed, eager)


EXACT = [
    lambda x, y: (x + y, x - y, x * y, x / y, -x, abs(x)),
    lambda x, y: (2 - x, 2 / x, x**2, x**3, x.abs() ** -0.5, torch.tensor(3.0) - x),
    lambda x, y: (x < y, x <= 1, 0 > x, x >= y, x == y, x != y),  # noqa: SIM300
    lambda x, y: ((x < 0) & (y < 0), (x < 0) | ~(y < 0), (x < 0) ^ (y < 0), (x < 0) + (y < 0)),
    lambda x, y: ((x < 0).float() + (y < 0).to(x.dtype), (x < 0) * y, torch.logical_and(x, y)),
    lambda x, y: (torch.where(x > 0, y, 2.0), x.where(y > 0, y), x.masked_fill(y < 0, 7)),
    lambda x, y: (x.sign(), x.sqrt(), x.rsqrt(), x.reciprocal(), x.square(), torch.relu(x)),
    lambda x, y: (x.maximum(y), torch.min(x, y), x.clamp(-1, 1), x.clip(max=y), x.clamp_min(0)),
    lambda x, y: (x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num(), x.fmax(y), x.copysign(y)),
    lambda x, y: (x.floor(), x.ceil(), x.round(), x.trunc(), torch.full_like(x, 2), x.clone()),
]
ROUNDED = [
    lambda x, y: (x.add(y, alpha=3), x.addcdiv(y, x, value=2), x.lerp(y, 0.9), x % y, x // y),
    lambda x, y: (x.exp(), x.expm1(), x.log(), x.log1p(), x.log2(), x.log10()),
    lambda x, y: (x.sin(), x.cos(), x.tanh(), x.sigmoid(), x.erf(), x.atan2(y)),
    lambda x, y: (x.abs() ** y, 2**x, x.abs() ** 0.3, x.atan(), x.hypot(y), x.asinh()),
]


@pytest.mark.parametrize("function", EXACT + ROUNDED)
def test_operations_agree_with_torch(function, device):
    edges = [0.0, 1.0, -1.0, 0.5, 2.5, *([NAN, INF, -INF] if function in EXACT else [])]
    x, y = torch.cartesian_prod(*[torch.cat([torch.tensor(edges), torch.randn(20)])] * 2).T
    expected = [result.float() for result in function(x, y)]

    def record(p, g, s0, s1, s2, s3, s4, s5):
        return p, *function(p, g), *[0.0] * (6 - len(expected))

    param = x.contiguous().to(device)
    param.grad = y.contiguous().to(device)
    optimizer = rule(state=[f"s{index}" for index in range(6)])(record)([param])
    optimizer.step()
    actual = [optimizer.state[param][f"s{index}"].cpu() for index in range(len(expected))]
    tolerance = {"rtol": 2e-7, "atol": 0} if function in EXACT else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


def branching(param, grad, *, step, lr=0.5, warmup=3, nesterov=False, period=2):
    if nesterov and step > 1:
        grad = 2 * grad
    rate = lr * min(1, step / warmup) * exp(-step) * math.cos(1 / step) * (step % period + 1)
    return param - rate * grad * ((1 + 1e-12 * step) - 1) * 1e12


@pytest.mark.parametrize("nesterov", [False, True])
def test_hyperparameters_may_branch_and_are_computed_in_float64(device, nesterov):
    [param] = parameters(device, shapes=[(50,)])
    optimizer, expected = rule()(branching)([param], nesterov=nesterov), param.detach().double()
    for step in range(1, 6):
        step_together(optimizer)
        expected = branching(expected, param.grad.double(), step=step, nesterov=nesterov)
        torch.testing.assert_close(param.detach(), expected.float())
    assert (math.cos.__module__, type(exp)) == ("math", type(len))


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8", "int4"])
def test_starting_values(state_dtype):
    @rule(state={"a": State(init=2.0, nonnegative=True), "b": State(init=-0.5)})
    def Constant(param, grad, a, b):
        return a * b, a, b

    optimizer = Constant(parameters(shapes=[(5000,)]), state_dtype=state_dtype)
    step_together(optimizer)
    assert_same(params_of(optimizer)[0].detach(), torch.full((5000,), -1.0))


def test_names_are_never_code():
    names = ['a"); #error', "int\n$(true)"]

    def function(param, grad, first, second, *, double=1.0, template=2.0):
        return param * double, first + template, second

    function.__name__ = "*/ #error"
    optimizer = rule(state=names)(function)(parameters())
    step_together(optimizer)
    assert all(entry[names[0]].eq(2).all() for entry in optimizer.state.values())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p, g, lr: p if g > 0 else -p, "branching on a tensor"),
        (lambda p, g, lr: p if torch.ones_like(g) else -p, "branching on a tensor"),
        (lambda p, g, lr: p.add_(g), "`add_`: it works in place"),
        (lambda p, g, lr: p @ g, "`matmul`"),
        (lambda p, g, lr: p[0], "`indexing`"),
        (lambda p, g, lr: p / g.stride(), "`stride`"),
        (lambda p, g, lr: p * float(lr), "`float`"),
        (lambda p, g, lr: p + torch.randn_like(p), "`randn_like`"),
        (lambda p, g, lr: p + torch.ones(3), "`add`.*not a Tensor"),
        (lambda p, g, lr: p.to(torch.bfloat16), "bfloat16"),
        (lambda p, g, lr: p.div(g, rounding_mode="floor"), "`div`"),
        (lambda p, g, lr: p & g, "comparisons"),
        (lambda p, g, lr: sum(p for n in range(99) if lr > n), "more than 64 paths"),
        (lambda p, g, lr: (p, g), "1 values, not 2"),
        (lambda p, g, lr: None, "1 values, not 0"),
    ],
)
def test_what_is_not_supported_is_named(body, message):
    with pytest.raises(TypeError, match=message):
        rule()(lambda p, g, *, lr=0.1: body(p, g, lr))


@pytest.mark.parametrize(
    ("state", "function", "message"),
    [
        ("m", lambda p, g, m: (p, m), "must list names"),
        ({"m": 0.0}, lambda p, g, m: (p, m), "map them to State"),
        (["m", "m"], lambda p, g, a, b: (p, a, b), "cannot be named 'm'"),
        (["step"], lambda p, g, m: (p, m), "cannot be named 'step'"),
        (["m_q8v1"], lambda p, g, m: (p, m), "cannot be named"),
        (list("abcdefg"), None, "may have 6 states"),
        (["m"], lambda p, g: p, r"must take \(param, grad, m"),
        (["m"], lambda p, g, m, lr=0.1: (p, m), "must take"),
        (["m", "v"], lambda p, g, v, m: (p, m, v), "must take"),
        ([], lambda p, g, *, seed=1: p, "has `seed` already"),
        ([], lambda p, g, *, mode="a": p, "default of `mode`"),
        ([], lambda p, g, *, many=(1,) * 21: p * sum(many), "may read 20 numbers"),
    ],
)
def test_bad_definitions(state, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rule(state=state)(function)


def test_a_rule_that_counts_refuses_moments_without_their_count():
    theirs = FusedAdamW(parameters())
    step_together(theirs)
    optimizer = rules.AdamW(clones(params_of(theirs)))
    saved = {**optimizer.state_dict(), "state": copy.deepcopy(theirs.state_dict()["state"])}
    del saved["state"][1]["step"]
    with pytest.raises(ValueError, match="no 'step'"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p, g, step, flag, lr: p - g if step in {500, 600} else p, "in a set"),
        (lambda p, g, step, flag, lr: p - {0.1: 1}.get(lr, 2) * g, "as a key"),
        (lambda p, g, step, flag, lr: p - lr * lr * g if flag is True else p, "another result"),
        (lambda p, g, step, flag, lr: p - g if p.dtype == torch.float32 else p, "test of a dtype"),
        (lambda p, g, step, flag, lr: p - g if p.dtype != torch.bfloat16 else p, "one trace"),
        (lambda p, g, step, flag, lr: p - g if p.dtype is torch.float16 else p, "one trace"),
        (lambda p, g, step, flag, lr: p - g if p.dtype in {torch.int8} else p, "one trace"),
        (lambda p, g, step, flag, lr: p - g if "16" in str(p.dtype) else p, "one trace"),
        (lambda p, g, step, flag, lr: p - g if g.dtype.itemsize == 2 else p, "one trace"),
        (lambda p, g, step, flag, lr: p - g if p.dtype is torch.float64 else p, "another result"),
        (lambda p, g, step, flag, lr: p - g if torch.is_tensor(g) else p, "another result"),
        (lambda p, g, step, flag, lr: p - g * isinstance(step, int), "another result"),
        (lambda p, g, step, flag, lr: p - torch.sqrt(lr) * (flag is False), "another result"),
    ],
)
def test_a_branch_that_tracing_cannot_see_is_refused(body, message):
    with pytest.raises(TypeError, match=message):
        rule()(lambda p, g, *, step, flag=False, lr=1e-9: body(p, g, step, flag, lr))


def test_augmented_assignment_changes_a_tensor_under_all_its_names():
    def function(param, grad, *, step, lr=0.1):
        alias, view, own, rate = grad, grad.to(grad.dtype).detach(), grad.clone(), lr
        grad *= 0.5
        lr *= 2
        if step in (1, 2):
            grad += 1
        param -= rate * alias + lr * view + own
        return param

    optimizer = rule()(function)([param := random(9)])
    for step in (1, 2, 3):
        param.grad = random(9)
        expected = function(param.clone(), param.grad.clone(), step=step)
        optimizer.step()
        torch.testing.assert_close(param, expected)
