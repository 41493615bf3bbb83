"""Rules for the tests, in a module that pickle and other processes can find."""

import math

import torch

from fused_optim import State, rule, sum_over_parameters
from fused_optim._jit import nodes, source, symbol, trace
from fused_optim._jit.schedule import schedule


def lion(param, grad, exp_avg, *, step, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
    direction = torch.sign(betas[0] * exp_avg + (1 - betas[0]) * grad)
    new_param = param * (1 - lr * weight_decay) - lr * direction
    return new_param, betas[1] * exp_avg + (1 - betas[1]) * grad


Lion = rule(state=["exp_avg"])(lion)


@rule(state={"exp_avg": State(), "exp_avg_sq": State(nonnegative=True)}, adam_moments=True)
def AdamW(p, g, m, v, *, step, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
    """A docstring."""
    m = m.lerp(g, 1 - betas[0])
    v = torch.addcmul(betas[1] * v, g, g, value=1 - betas[1])
    denominator = v.sqrt() / math.sqrt(1 - betas[1] ** step) + eps
    return p - lr * (m / (1 - betas[0] ** step) / denominator + weight_decay * p), m, v


@rule()
def Descent(param, grad, *, lr):
    return param - lr * grad


SIDES = {
    "mean": State(),
    "exact": State(init=0.5, exact=True),
    "row": State(shape="rows"),
    "column": State(init=1.0, shape="columns"),
    "peak": State(shape="scalar"),
}


def every_reduction(p, g, mean, exact, row, column, peak, *, lr=0.1, beta=0.75):
    """Has each kind of reduction and state, and sums of sums."""
    mean = mean.lerp(g, 1 - beta)
    exact = beta * exact + g
    peak = torch.maximum(beta * peak, g.abs().amax()) + p.norm() / (p.numel() + 1)
    if p.ndim < 2:
        return p - lr * (mean - mean.mean()) / peak, mean, exact, row, column, peak
    row = beta * row + (mean * mean).mean(dim=-1, keepdim=True)
    column = beta * column + g.amax(-2, keepdim=True) - g.amin(-2, keepdim=True)
    change = exact / (1 + row / row.amax(dim=-2, keepdim=True)) / (1 + column.abs())
    change = change / (1 + change.norm(dim=-1, keepdim=True)) + column.mean(-1, keepdim=True)
    return p - lr * change / peak + 0.01 * row.mean(), mean, exact, row, column, peak


EveryReduction = rule(state=SIDES)(every_reduction)


SPANNING = {
    "start": State(init="param"),
    "reach": State(init="first", shape="shared"),
    "count": State(shape="group"),
}


def spanning(p, g, start, reach, count, *, lr=0.1, beta=0.75, first=0.5):
    """Has a total of totals, and each kind of state that spans parameters."""
    size = sum_over_parameters(g.square().sum()).sqrt()
    reach = beta * reach + sum_over_parameters((p - start - g / size).abs().sum()) / (100 + size)
    return p - lr * reach / (1 + count) * g / size, start, reach, count + lr


Spanning = rule(state=SPANNING)(spanning)
Spanning.__qualname__ = "Spanning"  # for pickle


def clipped_filters(p, g, *, lr=0.1, limit=0.5):
    """Adaptive clipping (Brock et al., 2021), of a gradient whose filters are centred."""
    if p.ndim < 2:
        return p - lr * g
    others = tuple(range(1, p.ndim))
    g = g - g.mean(others, keepdim=True)
    sizes = [torch.linalg.vector_norm(each, dim=others, keepdim=True) for each in (p, g)]
    return p - lr * g * (limit * sizes[0] / (sizes[1] + 1e-3)).clamp(max=1) + 0.01 * sizes[0].mean()


ClippedFilters = rule()(clipped_filters)


def source_of(factor, function=lambda p, g, m, factor: (p - factor * m.tanh(), m + g)):
    states = [nodes.state_input(0, nodes.Level.ELEMENTS)]
    results = trace.trace(function, states, {"factor": factor}, symbol.Shape(2))
    changes = dict(zip([nodes.PARAM, *states], results, strict=True))
    return source.write(schedule(changes), [], states, [True], [None], {}, None).source
