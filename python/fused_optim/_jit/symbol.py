"""What a rule is called with while it is traced: it records what is done to it."""

import contextvars
import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from .._runtime import callers
from .nodes import Level, Node, Value, is_tensor, level_of, total_input
from .operations import OPERATIONS, as_number, item, to_bfloat16
from .reductions import REDUCTIONS, Axes, count_of


@dataclasses.dataclass
class Shape:
    """Of the parameters that a rule is being traced for."""

    ndim: int
    matters: bool = False  # whether the trace may differ for another number of dimensions
    # Whether the kernels see the first dimension as rows and all others as columns. None until the
    # rule has named a dimension.
    flattens: bool | None = None
    # What the rule has given to `orthogonalize`, under Muon's names for it.
    iteration: dict[str, Any] | None = None

    def axes(self, dims: Sequence[object]) -> frozenset[int]:
        named = sorted(
            dim % self.ndim
            for dim in dims
            if isinstance(dim, int) and -self.ndim <= dim < self.ndim
        )
        if self.ndim > 3 and len(dims) == len(named) and named == list(range(1, self.ndim)):
            self.choose(flattens=True)
            return frozenset([-1])
        return frozenset(map(self.axis, dims))

    def choose(self, flattens: bool) -> None:
        if self.flattens not in (None, flattens):
            raise Misfit(
                f"with {self.ndim} dimensions, a rule cannot both reduce all but the first, and "
                "use one of the last two or state for rows or columns"
            )
        self.matters, self.flattens = True, flattens

    def axis(self, dim: object) -> int:
        """-1 or -2, or raises."""
        self.choose(flattens=False)
        if not isinstance(dim, int):
            raise TypeError(f"a dimension must be a constant integer, not {type(dim).__name__}")
        ndim = max(self.ndim, 1)  # torch lets a 0-d tensor have one dimension here
        if not max(-2, -ndim) <= (axis := dim - ndim if dim >= 0 else dim) < 0:
            raise Misfit(
                f"a rule cannot use dimension {dim} of a tensor with {self.ndim} dimensions: only "
                "the last two, or all but the first, can be named. Branch on `param.ndim`"
            )
        return axis


shape: contextvars.ContextVar[Shape] = contextvars.ContextVar("shape")
#: Answers `if` for a condition that is the same for a whole tensor.
decide: contextvars.ContextVar[Callable[[Node], bool]] = contextvars.ContextVar("decide")
#: What the function has given to sum_over_parameters so far, on the path that is being traced.
terms: contextvars.ContextVar[list[Value]] = contextvars.ContextVar("terms")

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


class Unsupported(TypeError):
    """The rule does something that no kernel can."""


class Misfit(Unsupported):
    """The rule cannot take a parameter with the number of dimensions that it is traced for."""


def refuse(operation: str, reason: str) -> NoReturn:
    raise Unsupported(f"a rule cannot use {operation}: {reason}")


class _TracedDtype:
    """What `dtype` gives. One trace serves every dtype, so a rule can only hand this to `to`."""

    def refuse(self, *_: object) -> NoReturn:
        refuse("a test of a dtype", "one trace serves all dtypes. Give the group an option instead")

    __eq__ = __ne__ = __hash__ = __bool__ = __repr__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()


def unwrap(value: object) -> Value:
    if isinstance(value, Symbol):
        return value._node
    if isinstance(value, _Rounded):
        refuse("values in bfloat16", "convert the rounded values back first, with `type_as`")
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        value = value.item()
    if isinstance(value, bool):
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"it takes the rule's arguments and numbers, not a {type(value).__name__}")
    return float(value)


def apply(name: str, *args: object, **kwargs: object) -> "Symbol":
    if name in ("max", "min") and len(args) == 1 and not kwargs:
        name = f"a{name}"
    if name not in OPERATIONS and name not in REDUCTIONS:
        if name.endswith("_") and name[:-1] in OPERATIONS:
            refuse(f"`{name}`", f"it works in place; use `{name[:-1]}` and return the new value")
        refuse(f"`{name}`", "it is not among the supported operations")
    if name in _ALIASING and len(args) == 1 and isinstance(args[0], Symbol) and not kwargs:
        return args[0]
    try:
        if name in REDUCTIONS:
            return Symbol(_reduce(name, args, kwargs))
        values = [None if value is None else unwrap(value) for value in args]
        named = {key: unwrap(value) for key, value in kwargs.items() if value is not None}
        result = OPERATIONS[name](*values, **named)
    except Unsupported:
        raise
    except TypeError as error:
        refuse(f"`{name}` with these arguments", str(error).split("() ")[-1])
    return Symbol(result)


def _reduce(name: str, args: Sequence[object], kwargs: dict[str, object]) -> Value:
    given = {key: value for key, value in kwargs.items() if value is not None}
    operand, dim, keepdim, reduce = REDUCTIONS[name](*args, **given)
    value = unwrap(operand)
    axes: Axes = None
    if dims := dim if isinstance(dim, Sequence) else [dim] * (dim is not None):
        axes = shape.get().axes(dims)
        if len(axes) >= shape.get().ndim and (not keepdim or len(axes) == 1):
            axes = None  # they are all that it has
        elif keepdim is not True:
            raise Misfit(f"a rule cannot use `{name}` along a dimension without keepdim=True")
    return reduce(value, axes)


def total_of(term: object, in_group: object) -> "Symbol":
    in_group = bool(in_group)
    if level_of(value := unwrap(term)) > Level.TENSOR:
        refuse(
            "sum_over_parameters on several numbers",
            "reduce the whole tensor first, as with .sum()",
        )
    terms.get().append(as_number(value))
    return Symbol(total_input(len(terms.get()) - 1, in_group))


class _Sizes(Sequence["Symbol"]):
    """Stands for a tensor's `shape`."""

    def __init__(self, tensor: "Symbol") -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return self._tensor.ndim

    def __getitem__(self, dim: Any) -> Any:
        return self._tensor.size(dim)

    def __iter__(self) -> Any:
        return map(self._tensor.size, range(len(self)))


class Symbol:
    def __init__(self, node: Value) -> None:
        self._node = node

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> "Symbol":
        name = function.__name__.removeprefix("special_")
        if function is torch.numel:
            return Symbol(unwrap(args[0])).numel()
        if function is torch.Tensor.where:
            return Symbol(unwrap(args[0])).where(*args[1:], **(kwargs or {}))
        if name.startswith("__") and name in vars(cls):
            result: Symbol = vars(cls)[name](*args)
            return result
        return apply(name, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in OPERATIONS and name not in REDUCTIONS:
            apply(name)  # raises
        return lambda *args, **kwargs: apply(name, self, *args, **kwargs)

    def __bool__(self) -> bool:
        if level_of(self._node) > Level.TENSOR:
            refuse("branching on a tensor (if, and, or, not, min, max)", "use torch.where")
        return decide.get()(self._node) if isinstance(self._node, Node) else bool(self._node)

    def __hash__(self) -> int:
        if not is_tensor(self._node):
            refuse("a hyperparameter or `step` in a set or as a key", "use a tuple, or `==`")
        return id(self)

    @property
    def dtype(self) -> _TracedDtype:
        # No method sees `is`, and the check against eager calls tries only the wider dtypes.
        _, _, caller, *_ = callers.frames()
        if not {"bfloat16", "float16", "half"}.isdisjoint(caller.f_code.co_names):
            _TracedDtype().refuse()
        return _TracedDtype()

    @property
    def ndim(self) -> int:
        if level_of(self._node) <= Level.TENSOR:
            refuse("the dimensions of a single number", "ask for those of the parameter")
        shape.get().matters = True
        return shape.get().ndim

    def dim(self) -> int:
        return self.ndim

    @property
    def shape(self) -> Sequence["Symbol"]:
        return _Sizes(self)

    def size(self, dim: int | None = None) -> Any:
        if dim is None:
            return self.shape
        return Symbol(count_of(level_of(self._node), frozenset([shape.get().axis(dim)])))

    def numel(self) -> "Symbol":
        return Symbol(count_of(level_of(self._node)))

    def item(self) -> "Symbol":
        if level_of(self._node) > Level.TENSOR:
            refuse("`item` on a tensor of several numbers", "reduce the whole tensor first")
        return Symbol(item(self._node))

    def where(self, condition: object, other: object) -> "Symbol":
        return apply("where", condition, self, other)

    def to(self, dtype: object) -> "Symbol":
        if not (
            isinstance(dtype, Symbol | _TracedDtype) or dtype in (torch.float32, torch.float64)
        ):
            refuse(
                f"`to({dtype})`",
                "arithmetic is float32 or float64. To round, use `x.bfloat16().type_as(x)`",
            )
        return self.float()

    type_as = to

    def bfloat16(self) -> "_Rounded":
        return _Rounded(Symbol(to_bfloat16(self._node)))

    def float(self) -> "Symbol":
        is_number = isinstance(self._node, Node) and not self._node.is_truth
        return self if is_number else Symbol(as_number(self._node))


class _Rounded:
    """What `bfloat16` gives. The kernels have no arithmetic in that dtype."""

    def __init__(self, values: Symbol) -> None:
        self.float, self.to, self.type_as = values.float, values.to, values.type_as

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(
            f"`{name}` after `bfloat16`", "convert the rounded values back first, with `type_as`"
        )


def _define(method: str, operation: str) -> None:
    setattr(Symbol, f"__{method}__", lambda *args: apply(operation, *args))
    setattr(Symbol, f"__r{method}__", lambda a, b: apply(operation, b, a))


def _define_in_place(method: str) -> None:
    """As in Python, `x *= y` changes a tensor under all its names, and only rebinds a number."""

    def change(self: Symbol, other: object) -> Symbol:
        result = apply(_OPERATORS[method], self, other)
        if not is_tensor(self._node):
            return result
        self._node = result._node
        return self

    setattr(Symbol, f"__i{method}__", change)


for _method, _operation in _OPERATORS.items():
    _define(_method, _operation)
for _method in _IN_PLACE:
    _define_in_place(_method)
