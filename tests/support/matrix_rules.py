"""Rules that orthogonalise, and a way to call their functions on one matrix at a time."""

from typing import NamedTuple

import torch

from fused_optim import State, orthogonalize, rule
from harness import random

# This iteration does not magnify a rounding error, as the usual one can.
CONVERGING = (1.875, -1.25, 0.375)
BATCH = {"matrices": "batch"}
# A shape, what gives it its layout, and its group's keys.
LAYOUTS = [
    ((40, 24), torch.clone, {}),
    ((24, 40), lambda x: x.T.contiguous().T, {}),
    ((128, 320), torch.clone, {}),  # the Gram form
    ((3, 33, 50), torch.clone, BATCH),
    ((2, 3, 9, 7), lambda x: x.transpose(0, 1).contiguous().transpose(0, 1), BATCH),
    ((96, 64), torch.clone, {"split_sizes": [64, 15, 17]}),
    ((3, 16, 7), torch.clone, {**BATCH, "split_sizes": [9, 7]}),
    ((12, 5, 3, 3), lambda x: x.contiguous(memory_format=torch.channels_last), {}),
    ((12, 5, 3), torch.clone, {"matrices": "flatten", "split_sizes": [4, 8]}),
]


def lopsided(shape, device, dtype):
    """Its size grows from its first element to its last, so a sum over the wrong ones shows."""
    growth = torch.linspace(0.3, 3.0, torch.Size(shape).numel(), device=device).view(shape)
    return (random(shape, device) * growth).to(dtype)


@rule(state=["buffer"])
def Muon(
    p, g, buffer, *, lr=0.02, momentum=0.95, ns_steps=5, ns_coefficients=(3.4445, -4.775, 2.0315)
):
    buffer = buffer.lerp(g, 1 - momentum)
    update = orthogonalize(g.lerp(buffer, momentum), ns_steps, ns_coefficients)
    return p - lr * max(1, p.size(0) / p.size(1)) ** 0.5 * update, buffer


def plain(p, g, mean, *, lr=0.5):
    mean = mean.lerp(g, 0.5)
    return p - lr * orthogonalize(mean, 4, CONVERGING), mean


def rows(p, g, mean, row, peak, *, lr=0.5):
    """Has sums of each kind before the iteration and after, and uses the gradient again."""
    mean = mean.lerp(g, 0.5)
    peak = torch.maximum(0.5 * peak, g.abs().amax())
    evened = mean / mean.norm(dim=-1, keepdim=True) * (1 + g.abs().mean(-2, keepdim=True))
    u = orthogonalize(evened, 4, CONVERGING)
    row = row + u.square().mean(-1, keepdim=True)
    u = u / row.sqrt()
    u = u / u.norm() * p.size(0) ** 0.5 + 0.1 * g / peak + 0.1 * u.mean((-2, -1), keepdim=True)
    return p - lr * peak * u / p.numel() ** 0.25, mean, row, peak


def columns(p, g, mean, column, square, *, lr=0.5):
    """Takes a sum beside the direction's, and keeps state that depends on the iteration."""
    mean = mean.lerp(g, 0.5)
    u = orthogonalize(mean, 4, CONVERGING)
    column, square = column + u.square().sum(-2, keepdim=True), square + u * u
    return p - lr * p.norm() * u / (column + square).sqrt() / p.numel() ** 0.5, mean, column, square


class Rule(NamedTuple):
    cls: type
    function: object
    states: dict
    takes: object  # whether it takes a row of LAYOUTS


def _rule(function, takes=lambda _: True, **states):
    cls = rule(state=(states := {"mean": State(), **states}))(function)
    cls.__qualname__ = function.__name__.title()  # for pickle
    return Rule(cls, function, states, takes)


def has_whole_columns(layout):
    shape, _, keys = layout
    return "split_sizes" not in keys and (len(shape) == 2 or keys.get("matrices") == "batch")


RULES = {
    "plain": _rule(plain),
    "rows": _rule(rows, row=State(shape="rows"), peak=State(shape="scalar")),
    "columns": _rule(
        columns, has_whole_columns, column=State(0.1, shape="columns"), square=State(0.01, True)
    ),
}
Plain, Rows, Columns = (each.cls for each in RULES.values())


class ByMatrix:
    """The one parameter of a group, in float32, with separate state for each of its matrices."""

    def __init__(self, function, states, group):
        self.function, self.group = function, group
        self.weights = group["params"][0].detach().float().contiguous().clone()
        self.states = [
            [self._start(each, *matrix.shape) for each in states.values()]
            for matrix in self.matrices(self.weights)
        ]

    def _start(self, state, rows, columns):
        shapes = {"param": (rows, columns), "rows": (rows, 1), "columns": (1, columns)}
        return self.weights.new_full(shapes.get(state.shape, ()), state.init)

    def matrices(self, tensor):
        is_stack = self.group.get("matrices") == "batch"
        stack = tensor.flatten(0, -3) if is_stack else [tensor.flatten(1)]
        return [part for each in stack for part in each.split(self.group.get("split_sizes", 10**9))]

    def step(self, grad):
        pairs = zip(self.matrices(self.weights), self.matrices(grad.float()), strict=True)
        for (weights, gradient), state in zip(pairs, self.states, strict=True):
            new, *state[:] = self.function(weights, gradient, *state)
            weights.copy_(new)
