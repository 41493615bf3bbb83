"""What a rule is called with while it is traced: it records what is done to it."""

import contextvars
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .operations import OPERATIONS, Node, Value, as_number, varies

#: Answers `if` for a condition on hyperparameters.
decide: contextvars.ContextVar[Callable[[Node], bool]] = contextvars.ContextVar("decide")

# Python's operators, by the name of their special method.
_OPERATORS = {
    **{
        name: name
        for name in [
            "add",
            "sub",
            "mul",
            "pow",
            "lt",
            "le",
            "gt",
            "ge",
            "eq",
            "ne",
            "neg",
            "abs",
            "round",
        ]
    },
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "pos": "positive",
    "matmul": "matmul",
    "getitem": "indexing",
    "setitem": "assignment by index",
    "len": "len",
    "iter": "iteration",
    "float": "float",
    "int": "int",
    "index": "int",
}
_IN_PLACE = ("add", "sub", "mul", "pow", "truediv", "floordiv", "mod", "and", "or", "xor")
# torch returns the tensor itself from these, or a view of it, so a later `*=` changes both.
_ALIASING = ("detach", "contiguous", "positive", "as_tensor")
_OWN_DTYPE = object()


class Unsupported(TypeError):
    """The rule does something that no element-wise kernel can."""


def refuse(operation: str, reason: str) -> NoReturn:
    raise Unsupported(f"a rule cannot use {operation}: {reason}")


def unwrap(value: object) -> Value:
    if isinstance(value, Symbol):
        return value._node
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        value = value.item()
    if isinstance(value, bool):
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"it takes the rule's arguments and numbers, not a {type(value).__name__}")
    return float(value)


def apply(name: str, *args: object, **kwargs: object) -> "Symbol":
    if name not in OPERATIONS:
        if name.endswith("_") and name[:-1] in OPERATIONS:
            refuse(f"`{name}`", f"it works in place; use `{name[:-1]}` and return the new value")
        refuse(f"`{name}`", "it is not among the supported element-wise operations")
    if name in _ALIASING and len(args) == 1 and isinstance(args[0], Symbol) and not kwargs:
        return args[0]
    try:
        values = [None if value is None else unwrap(value) for value in args]
        named = {key: unwrap(value) for key, value in kwargs.items() if value is not None}
        result = OPERATIONS[name](*values, **named)
    except TypeError as error:
        refuse(f"`{name}` with these arguments", str(error).split("() ")[-1])
    return Symbol(result)


class Symbol:
    dtype = _OWN_DTYPE

    def __init__(self, node: Value) -> None:
        self._node = node

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> "Symbol":
        name = function.__name__.removeprefix("special_")
        if function is torch.Tensor.where:
            return Symbol(unwrap(args[0])).where(*args[1:], **(kwargs or {}))
        if name.startswith("__") and name in vars(cls):
            result: Symbol = vars(cls)[name](*args)
            return result
        return apply(name, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in OPERATIONS:
            apply(name)  # raises
        return lambda *args, **kwargs: apply(name, self, *args, **kwargs)

    def __bool__(self) -> bool:
        if varies(self._node):
            refuse("branching on a tensor (if, and, or, not, min, max)", "use torch.where")
        return decide.get()(self._node) if isinstance(self._node, Node) else bool(self._node)

    def __hash__(self) -> int:
        if not varies(self._node):
            refuse("a hyperparameter or `step` in a set or as a key", "use a tuple, or `==`")
        return id(self)

    def where(self, condition: object, other: object) -> "Symbol":
        return apply("where", condition, self, other)

    def to(self, dtype: object) -> "Symbol":
        if not (isinstance(dtype, Symbol) or dtype in (_OWN_DTYPE, torch.float32, torch.float64)):
            refuse(f"`to({dtype})`", "arithmetic is float32, or float64 for such parameters")
        return self.float()

    type_as = to

    def float(self) -> "Symbol":
        is_number = isinstance(self._node, Node) and not self._node.is_truth
        return self if is_number else Symbol(as_number(self._node))


def _define(method: str, operation: str) -> None:
    setattr(Symbol, f"__{method}__", lambda *args: apply(operation, *args))
    setattr(Symbol, f"__r{method}__", lambda a, b: apply(operation, b, a))


def _define_in_place(method: str) -> None:
    """As in Python, `x *= y` changes a tensor under all its names, and only rebinds a number."""

    def change(self: Symbol, other: object) -> Symbol:
        result = apply(_OPERATORS[method], self, other)
        if not varies(self._node):
            return result
        self._node = result._node
        return self

    setattr(Symbol, f"__i{method}__", change)


for _method, _operation in _OPERATORS.items():
    _define(_method, _operation)
for _method in _IN_PLACE:
    _define_in_place(_method)
