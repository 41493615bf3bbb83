"""A rule's own function, called on float64 tensors, as an optimizer to compare with."""

import inspect
from unittest import mock

import torch

from harness import exact, give_grads, params_of

# Both orientations of narrow shapes, several strips and bands of each backend, and odd lengths.
SHAPES = [
    *[(), (1,), (37,), (1, 9000), (9000, 1), (9000, 2), (2, 4200), (130, 264), (257, 67)],
    *[(300, 16), (3, 140, 40), (40, 9, 3, 3), (70, 3, 1, 1), (2, 3, 2, 5, 4)],
]
# A shape, and the order of its dimensions in memory.
LAYOUTS = [
    ((130, 150), (1, 0)),
    ((9, 40, 3, 5), (0, 2, 3, 1)),
    ((9, 40, 1, 5), (0, 2, 3, 1)),
    ((9, 40, 5, 1), (0, 2, 3, 1)),
    ((4, 60, 70), (1, 0, 2)),
    ((4, 60, 70), (2, 0, 1)),
    ((3, 4, 33, 32), (1, 0, 2, 3)),
    ((3, 4, 33, 32), (1, 3, 0, 2)),
]


def laid_out(tensor, order):
    back = [order.index(dim) for dim in range(tensor.ndim)]
    return torch.nn.Parameter(tensor.detach().permute(order).contiguous().permute(back))


def state_shape(state, shape):
    gone = {"rows": 1, "columns": 2}.get(state.shape)
    sizes = [1 if len(shape) - dim == gone else size for dim, size in enumerate(shape)]
    return [] if state.shape in ("scalar", "shared", "group") else sizes


def on_each(function, arguments, **keywords):
    """Calls it with each parameter's arguments, again and again until every total is known."""
    totals = []
    while True:
        results, terms = [], []

        def total(term):
            calls.append(term)
            return totals[len(calls) - 1] if len(calls) <= len(totals) else term

        with mock.patch.dict(function.__globals__, sum_over_parameters=total):
            for each in arguments:
                terms.append(calls := [])
                new = function(*each, **keywords)
                results.append(new if isinstance(new, tuple) else (new,))
        if len(totals) == len(calls):
            return results
        totals.append(sum(torch.as_tensor(own[len(totals)]).double() for own in terms))


def check_steps(optimizer, function, states, steps=2, tolerance=2e-6):
    """Each step starts from the optimizer's own weights and state, so errors do not add up."""

    def old_value(name, state, param, entry):
        if state.shape in ("shared", "group"):
            return torch.tensor(float(optimizer.param_groups[0][name]), dtype=torch.float64)
        if name in entry:
            return exact(entry[name])
        if state.init == "param":
            return exact(optimizer.master_weight(param))
        return torch.full(state_shape(state, param.shape), state.init, dtype=torch.float64)

    for step in range(1, steps + 1):
        give_grads(params := params_of(optimizer))
        before = optimizer.torch_state_dict()["state"]
        counted = {"step": step} if "step" in inspect.signature(function).parameters else {}
        arguments = [
            (
                exact(optimizer.master_weight(param)),
                exact(param.grad),
                *(old_value(*item, param, before.get(index, {})) for item in states.items()),
            )
            for index, param in enumerate(params)
        ]
        expected = on_each(function, arguments, **counted)
        optimizer.step()
        for param, (weights, *new) in zip(params, expected, strict=True):
            assert_near(optimizer.master_weight(param), weights, tolerance)
            for (name, state), value in zip(states.items(), new, strict=True):
                actual = optimizer.state[param].get(name, optimizer.param_groups[-1].get(name))
                if actual is not None:
                    actual = torch.as_tensor(actual, dtype=torch.float64)
                    assert list(actual.shape) == state_shape(state, param.shape)
                    assert_near(actual, torch.as_tensor(value).double(), tolerance)


def assert_near(actual, expected, tolerance):
    """Relative to the largest value, since a sum may cancel."""
    expected = expected.detach().cpu()
    if expected.numel() == 1:
        expected = expected.reshape(())
    scale = max(float(expected.abs().max()), 1) if expected.numel() else 0
    expected = expected.expand(actual.shape)
    torch.testing.assert_close(exact(actual), expected.double(), rtol=0, atol=tolerance * scale)
