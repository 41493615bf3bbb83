"""Seeded random rules, each compared with its own function in float64."""

import math
import random

import pytest
import torch

from eager import LAYOUTS, SHAPES, check_steps, laid_out
from fused_optim import State, rule, sum_over_parameters
from harness import parameters

pytestmark = [pytest.mark.compiler, pytest.mark.soak]

# Each is continuous and keeps its values small, so that rounding cannot grow without bound.
COMBINATIONS = [
    lambda a, b: (a + b) / 2,
    lambda a, b: a - 0.5 * b,
    lambda a, b: a * b / (1 + (a * b).abs()),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.maximum(a, b),
    lambda a, b: (a * a + b * b + 1).rsqrt(),
]
REDUCTIONS = ["sum", "mean", "amax", "amin", "norm", "var", "std"]
# The axes along which a state of each shape must not vary.
REDUCED = {"param": [], "rows": [-1], "columns": [-2], "scalar": [None]}


def reduce(value, name, dim, flattens=False):
    options = {"correction": 0} if name in ("var", "std") else {}  # an axis may have one element
    if dim is None:
        result, count = getattr(value, name)(**options), value.numel()
    elif flattens:  # over all dimensions but the first
        result = getattr(value, name)(dim=tuple(range(1, value.ndim)), keepdim=True, **options)
        count = value.numel() / result.numel()
    else:
        result, count = getattr(value, name)(dim=dim, keepdim=True, **options), value.size(dim)
    return (
        result / count if name == "sum" else result / math.sqrt(count) if name == "norm" else result
    )


def mean_over_parameters(value, _):
    return sum_over_parameters(value) / sum_over_parameters(1)


def draw_rule(seed):
    """A straight-line program over a growing list of values, some of which become the results."""
    draw = random.Random(seed)
    flattens = seed % 4 == 3
    shapes = [draw.choice(["param", "scalar"] if flattens else list(REDUCED)) for _ in range(3)]
    states = {f"s{at}": State(init=0.25 * at, shape=shape) for at, shape in enumerate(shapes)}
    states |= {"start": State(init="param"), "shared": State(init=0.5, shape="shared")}
    is_single = [False, False, *(shape == "scalar" for shape in shapes), False, True]
    steps = []
    for _ in range(draw.randint(5, 12)):
        a, b = (max(draw.choices(range(len(is_single)), k=2)) for _ in range(2))
        if is_single[a] and draw.random() < 0.4:
            steps.append((mean_over_parameters, a, a))
            is_single.append(True)
        elif draw.random() < 0.4:
            dim = None if is_single[a] else draw.choice([None, -1, -2])
            steps.append((draw.choice(REDUCTIONS), a, dim))
            is_single.append(dim is None)
        else:
            b = draw.choice([b, 0, 1])
            steps.append((draw.choice(COMBINATIONS), a, b))
            is_single.append(is_single[a] and is_single[b])
    picks = [(draw.randrange(len(is_single)), draw.choice(REDUCTIONS)) for _ in shapes]

    def function(p, g, s0, s1, s2, start, shared, *, gain=None):
        values = [p, g, s0, s1, s2, start, shared]
        for operation, a, b in steps:
            is_reduction = isinstance(operation, str)
            values.append(
                reduce(values[a], operation, b, flattens)
                if is_reduction
                else operation(values[a], values[b])
            )
        new = []
        for (at, name), shape in zip(picks, shapes, strict=True):
            value = values[at]
            for dim in () if is_single[at] else REDUCED[shape]:
                value = reduce(value, name, dim)
            new.append(value)
        last = max(at for at, single in enumerate(is_single) if single)
        shared = shared / 2 + mean_over_parameters(values[last], None)
        change = values[-1] + values[-2] * new[0] + (p - start)
        return p - (0.25 if gain is None else gain) * change, *new, start, shared

    return function, states


@pytest.mark.parametrize("share", range(3))
def test_a_random_rule_gives_what_its_function_gives(device, share, length):
    for seed in range(share, length(9, 240), 3):
        function, states = draw_rule(seed)
        params = parameters(device, shapes=[shape for shape in SHAPES if len(shape) >= 2])
        params += [laid_out(torch.randn(shape).to(device), order) for shape, order in LAYOUTS[:2]]
        try:
            check_steps(rule(state=states)(function)(params), function, states, tolerance=1e-5)
        except Exception as error:
            raise AssertionError(f"the rule of seed {seed} failed") from error
