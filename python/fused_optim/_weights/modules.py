"""What a streamer puts on a model's modules. No module changes its class.

A deep copy of the model streams its own weights. A pickle, or a deep copy of a part, is plain.
"""

import copy
import dataclasses
import functools
import inspect
import types
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from .._runtime import interrupts, torch_internals
from .._runtime.entry import never_compiled
from .streamer import Streamer
from .survey import Block, Survey

_SEAT = "_fused_optim_seat"


@dataclasses.dataclass(eq=False)
class _Seat:
    streamer: Streamer | None
    forward: Callable[..., Any] | None  # any that the module had in the place of its class's

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Seat":
        old = self.streamer
        if old and id(old) not in memo and id(old.survey.model) in memo:
            whole: set[Module] = set()
            survey = Survey(memo[id(old.survey.model)], whole, old.survey.device)
            memo[id(old)] = Streamer(survey, old.gpu_bytes, old.sends_activations)
            whole.update(copy.deepcopy(list(old.survey.whole), memo))
        return _Seat(memo.get(id(old)), copy.deepcopy(self.forward, memo))


class _Lender(dict[str, Any]):
    """A module's parameters between its calls. While the model computes, it gives twins."""

    def __init__(self, params: dict[str, Any], streamer: Streamer, block: Block) -> None:
        super().__init__(dict.items(params))
        self.streamer, self.block = streamer, block

    @never_compiled
    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        return self.streamer.lend(self.block, param) if self.streamer.is_computing() else param

    def items(self) -> Any:
        """`next(module.parameters()).device` must be where the module computes."""
        if self.streamer.is_computing():
            return ((name, self[name]) for name in self)
        return super().items()

    def __reduce__(self) -> Any:
        return dict, (list(super().items()),)


def streamer_of(module: Module) -> Streamer | None:
    seat = vars(module).get(_SEAT)
    return seat and seat.streamer


def install(streamer: Streamer) -> None:
    """Surveys the model, and equips any modules that are new."""
    if streamer.survey.is_fresh():
        for module in streamer.survey.blocks:
            _follow_new_forward(module)
        return
    for module in streamer.survey.model.modules():
        if streamer_of(module) not in (None, streamer):
            raise ValueError(
                f"offload_weights has already been given this model's {type(module).__name__}, or "
                "another model that has it. Call it once, on a module that holds them all"
            )
    streamer.survey.refresh()
    for module, block in streamer.survey.blocks.items():
        for member in block.members:
            own = torch_internals.own_parameters(member)
            if not isinstance(own, _Lender):
                torch_internals.set_own_parameters(member, _Lender(own, streamer, block))
        if seat := vars(module).get(_SEAT):
            seat.streamer = streamer
            _follow_new_forward(module)
        else:
            vars(module).update(
                {_SEAT: _Seat(streamer, vars(module).get("forward"))},
                forward=types.MethodType(_forward_like(module.forward), module),
                _apply=types.MethodType(_apply, module),
            )
    streamer.survey.note_parts()


def _forward_like(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Trainers read the signature. It has no `__wrapped__`, or accelerate would take it off."""
    forward = never_compiled(_call, recursive=False)
    del vars(forward)["__wrapped__"]
    own = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.signature(stock)
    vars(forward)["__signature__"] = signature.replace(
        parameters=[own, *signature.parameters.values()]
    )
    forward.__name__, forward.__doc__ = "forward", stock.__doc__
    vars(forward)[_SEAT] = None
    return forward


def _follow_new_forward(module: Module) -> None:
    """TRL replaces the method with one that may never call ours. A decorator copies our mark."""
    method = module.forward
    if getattr(method, "__self__", None) is not module or hasattr(method, _SEAT):
        return
    function = method.__func__  # type: ignore[attr-defined]

    @functools.wraps(function)
    def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        return _run(module, types.MethodType(function, module), args, kwargs)

    vars(forward)[_SEAT] = None
    vars(module)["forward"] = types.MethodType(forward, module)


def _call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """A forward hook would not do, since torch calls none after Ctrl-C."""
    forward = vars(module)[_SEAT].forward or types.MethodType(type(module).forward, module)
    return _run(module, forward, args, kwargs)


@functools.partial(never_compiled, recursive=False)
def _run(module: Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if (streamer := streamer_of(module)) is None:
        return forward(*args, **kwargs)
    is_outermost, depth = _begins_a_pass(streamer), len(streamer.calls)
    try:
        args, kwargs = _enter(streamer, module, is_outermost, args, kwargs)
        return forward(*args, **kwargs)
    finally:
        _leave(streamer, depth)


_begins_a_pass = never_compiled(Streamer.begins_a_pass)


@never_compiled
def _enter(streamer: Streamer, module: Module, is_outermost: bool, args: Any, kwargs: Any) -> Any:
    with interrupts.deferred():
        if is_outermost:
            install(streamer)
            streamer.begin_forward(module)
            args, kwargs = _on_device(streamer.survey.device, args, kwargs)
        block = streamer.survey.blocks.get(module) or Block(module, is_whole=False)
        streamer.enter(block, [*args, *kwargs.values()])
    return args, kwargs


@never_compiled
def _leave(streamer: Streamer, depth: int) -> None:
    with interrupts.deferred():
        streamer.leave(depth)


def _on_device(device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    """Inputs that are all on the CPU have followed `model.device`, as `generate` makes them do.

    If any is elsewhere, the others are on the CPU on purpose, as the lengths of sequences may be.
    """

    def moved(value: Any) -> object:
        if hasattr(value, "to") and issubclass(type(value), PackedSequence | Mapping):
            return copy.copy(value).to(device)
        if all(each.device == device for each in torch_internals.tensors_in(value)):
            return value
        return torch_internals.map_instances(Tensor, lambda each: each.to(device), value)

    given = [
        dict(each) if isinstance(each, UserDict) else each for each in (*args, *kwargs.values())
    ]
    tensors = list(filter(torch.is_tensor, given)) or torch_internals.tensors_in(given)
    if not all(each.is_cpu for each in tensors):
        return args, kwargs
    return tuple(map(moved, args)), {key: moved(value) for key, value in kwargs.items()}


def _apply(module: Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """What `to`, `cuda` and `half` call. Trainers use those to move every model to the GPU."""
    if streamer := streamer_of(module):
        _follow_new_forward(module)
    if streamer and not isinstance(fn, _StayingOnTheHost):
        fn = _StayingOnTheHost(fn, streamer.survey.device, set(map(id, module.buffers())))
    return torch_internals.apply_of(type(module))(module, fn, *args, **kwargs)


@dataclasses.dataclass
class _StayingOnTheHost:
    convert: Callable[[Tensor], Tensor]
    device: torch.device
    buffers: set[int]

    def __call__(self, tensor: Tensor) -> Tensor:
        """A small example shows what the conversion would do to a weight or its gradient."""
        if id(tensor) in self.buffers:
            return self.convert(tensor)
        order = tensor.dim_order()
        small = torch.empty_permuted((2,) * len(order), order, dtype=tensor.dtype, device="cpu")
        result = self.convert(small)
        if result.is_cpu:
            return self.convert(tensor)
        if result.device != self.device:
            raise ValueError(
                f"this model computes on {self.device}, as offload_weights was told, and cannot be "
                f"moved to {result.device}"
            )
        if (result.dtype, result.stride()) == (small.dtype, small.stride()):
            return tensor
        new = torch.empty_permuted(
            tensor.shape, result.dim_order(), dtype=result.dtype, device="cpu"
        )
        return new.copy_(tensor)
