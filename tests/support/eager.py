"""A rule's own function, called on float64 tensors, as an optimizer to compare with."""

import inspect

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
    return [] if state.shape == "scalar" else sizes


def check_steps(optimizer, function, states, steps=2, tolerance=2e-6):
    """Each step starts from the optimizer's own weights and state, so errors do not add up."""
    for step in range(1, steps + 1):
        give_grads(params := params_of(optimizer))
        before = optimizer.torch_state_dict()["state"]
        counted = {"step": step} if "step" in inspect.signature(function).parameters else {}
        expected = []
        for index, param in enumerate(params):
            old = [
                exact(before[index][name])
                if name in before.get(index, ())
                else torch.full(state_shape(state, param.shape), state.init, dtype=torch.float64)
                for name, state in states.items()
            ]
            new = function(
                exact(optimizer.master_weight(param)), exact(param.grad), *old, **counted
            )
            expected.append(new if isinstance(new, tuple) else (new,))
        optimizer.step()
        for param, (weights, *new) in zip(params, expected, strict=True):
            assert_near(optimizer.master_weight(param), weights, tolerance)
            for (name, state), value in zip(states.items(), new, strict=True):
                if (actual := optimizer.state[param].get(name)) is not None:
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
