"""Checking a trace against its function, called on real tensors and numbers.

A symbol cannot see `flag is True` or `isinstance(lr, float)`, so tracing would take one branch
without knowing that there is another.
"""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import iteration, symbol
from .evaluate import evaluate, shape_of
from .nodes import GRAD, LENGTHS, PARAM, Node, Value

REQUIRED = inspect.Parameter.empty
_STEPS = (1, 2, 3, 10, 1000)
# By their number of dimensions, the shapes of the samples. Any more dimensions have a length of 1.
_SHAPES = [(), (16,), (3, 5), (2, 3, 4)]


def verify(
    function: Callable[..., Any],
    results: Sequence[Value],
    states: Sequence[Node],
    signed: Sequence[bool],
    nodes: Mapping[str, Any],
    defaults: Mapping[str, Any],
    traced_for: symbol.Shape,
) -> None:
    """`nodes` is what `trace` was given. `defaults` may have REQUIRED."""
    generator = torch.Generator("cpu").manual_seed(0)
    sample = _SHAPES[min(traced_for.ndim, 3)]
    shape = sample[:1] + (1,) * (traced_for.ndim - 3) + sample[1:]
    seen = (shape[0], math.prod(shape[1:])) if traced_for.flattens else shape
    given = [PARAM, GRAD, *states]
    drawn = (
        torch.randn(
            shape_of(n.level, shape), generator=generator, dtype=torch.float32, device="cpu"
        )
        for n in given
    )
    tensors = [t if s else t.abs() for t, s in zip(drawn, [True, True, *signed], strict=True)]
    lengths = (math.prod(seen[:-2]), *(1, 1, *seen)[-2:])
    arrays = [t.reshape(seen) if t.shape == shape else t for t in tensors]
    agree = functools.partial(_agree, shape)

    def unflattened(value: Tensor) -> Tensor:
        return value.expand(seen).reshape(shape) if value.ndim == len(seen) < len(shape) else value

    for numbers in _samples(defaults, "step" in nodes):
        named = zip([*given, *LENGTHS], [*arrays, *lengths], strict=True)
        inputs: dict[str, Any] = {node.name: value for node, value in named}
        for key, value in numbers.items():
            pairs = zip(_items(nodes[key]), _items(value), strict=True)
            inputs.update(
                (node.name, math.nan if number is None else number) for node, number in pairs
            )
        traced = {
            dtype: [unflattened(each) for each in evaluate(results, inputs, dtype, seen)]
            for dtype in (torch.float32, torch.float64)
        }
        for dtype, values in traced.items():
            eager = _call(function, [tensor.to(dtype) for tensor in tensors], numbers)
            if eager and not all(map(agree, eager, values, *traced.values())):
                symbol.refuse(
                    "`is`, `isinstance`, a test of a dtype, or values that change between calls",
                    f"called on {dtype} tensors with {numbers}, the function gives another "
                    "result than its trace. Branch on hyperparameters with `if flag` or `==`",
                )


def _items(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _samples(defaults: Mapping[str, Any], has_step: bool) -> Iterator[dict[str, Any]]:
    """The defaults; values near a half, so that no term is too small to show; each flag turned."""
    large = {key: _near_a_half(value, at) for at, (key, value) in enumerate(defaults.items())}
    usual = {key: large[key] if value is REQUIRED else value for key, value in defaults.items()}
    others = [
        {**large, key: flag}
        for key, value in defaults.items()
        if value is REQUIRED or value is None or isinstance(value, bool)
        for flag in (False, True)
    ]
    for at, numbers in enumerate([*[usual, large] * len(_STEPS), *others]):
        if has_step:
            yield {**numbers, "step": _STEPS[at // 2 % len(_STEPS)]}
        elif not 2 <= at < 2 * len(_STEPS):
            yield numbers


def _near_a_half(default: Any, position: float) -> Any:
    if isinstance(default, tuple | list):
        return tuple(_near_a_half(each, position + at / 3) for at, each in enumerate(default))
    return default if isinstance(default, int) and default else 0.4137 + position / 61


def _call(
    function: Callable[..., Any], tensors: list[Tensor], numbers: Mapping[str, Any]
) -> list[Tensor] | None:
    """None if the function cannot be called so: it may divide by zero, say."""
    # A rule may call torch's functions on a hyperparameter, and they take only tensors.
    as_tensors = {
        key: torch.tensor(value, dtype=torch.float64, device="cpu")
        for key, value in numbers.items()
        if not isinstance(value, bool | None)
    }
    for keywords in (numbers, {**numbers, **as_tensors}):
        token = iteration.is_sampled.set(True)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                returned = function(*(tensor.clone() for tensor in tensors), **keywords)
            return [torch.as_tensor(each, device="cpu") for each in _items(returned)]
        except (ArithmeticError, IndexError, ValueError):
            return None
        except (AttributeError, RuntimeError, TypeError):
            continue
        finally:
            iteration.is_sampled.reset(token)
    return None


def _agree(
    shape: Sequence[int], eager: Tensor, traced: Tensor, single: Tensor, double: Tensor
) -> bool:
    """Within what float32's rounding does to this result, which `single` and `double` show."""
    noise = (single - double).abs().nan_to_num(math.inf, math.inf)
    size = double.abs().nan_to_num(0, 0).max().clamp(min=1)
    tolerance = 16 * noise.nan_to_num(0, 0).max() + 1e-5 * size
    is_close = (eager.double() - traced.double()).abs() <= tolerance
    is_comparable = eager.isfinite() & (noise.isfinite() | double.isnan())
    # An element or two may lie on the edge of a comparison, where rounding decides.
    return int((is_comparable & ~is_close).expand(shape).sum()) <= (2 if shape else 0)
