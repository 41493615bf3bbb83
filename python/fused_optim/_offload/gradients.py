"""Sending each gradient to the host as soon as backward has made it."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from .._options.tables import Tables
from .._runtime import cuda_graphs, links
from .._runtime.entry import entry_point
from .._state.location import Location
from .._tensors import layouts, shards
from .._tensors.host_gradient import HostGradient
from .._tensors.host_sum import HostSum
from .._tensors.results import CPU
from .._weights import weight
from .arrivals import Arrivals, local_gradient
from .placement import Offloaded


class GradientOffload:
    """Has hooks on each parameter, which take the first gradient after a zero_grad().

    Autograd adds the later gradients to the HostGradient that the hooks leave in `.grad`.
    """

    def __init__(self, placement: Offloaded) -> None:
        self._placement = placement
        # By id, because torch.utils.swap_tensors refuses a tensor that has a weak reference.
        self._hooked: dict[int, weakref.ref[Arrivals]] = {}
        self._sums: dict[int, HostSum] = {}
        self._links: dict[torch.device, links.Link] = {}
        self._lock = threading.Lock()  # for making sums, which autograd does on several threads
        self._is_paused = False
        self._tables = Tables([], {}, {})
        self._forward_hooks = contextlib.ExitStack()
        weakref.finalize(self, _remove_hooks, self._hooked, self._forward_hooks)

    def follow(self, tables: Tables) -> None:
        """Hooks the parameters that the groups have now, and lets go of any others."""
        self._forward_hooks.close()
        params = {id(param): param for param in tables.params()}
        for key, reference in list(self._hooked.items()):
            if (arrivals := reference()) is None:
                continue
            if key in params and arrivals.is_on(params[key]):
                arrivals.refresh(params.pop(key))
            else:
                self._forget(key)
                arrivals.remove()
        self.hook(list(params.values()), tables)

    def hook(self, params: list[Tensor], tables: Tables) -> None:
        for param in params:
            _check(param)
        self._tables = tables
        for param in params:
            if (key := id(param)) not in self._hooked and _can_have_gradient(param):
                arrivals = Arrivals(param, _weakly(self._take))
                self._hooked[key] = weakref.ref(arrivals, _weakly(self._note_death, key))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the block, a parameter that has no sum keeps its gradient on its device."""
        try:
            self._is_paused = True
            yield
        finally:
            self._is_paused = False

    def memories(self) -> dict[int, Tensor]:
        """By the parameter's id. zero_grad() leaves each one in place for the next sum."""
        return {key: total.memory for key, total in self._sums.items()}

    def _forget(self, key: int) -> None:
        self._hooked.pop(key, None)
        self._sums.pop(key, None)

    def _note_death(self, key: int, _: object) -> None:
        """A parameter has been freed, so the groups have changed, as when accelerate shards them.

        Nothing tells us when the new parameters are in place, but a forward pass comes after that.
        """
        self._forget(key)
        self._forward_hooks.close()
        hook = register_module_forward_pre_hook(_weakly(self._follow_before_forward))
        self._forward_hooks.enter_context(hook)

    def _follow_before_forward(self, *_: object) -> None:
        self.follow(self._tables)

    @entry_point
    def _take(self, param: Tensor) -> None:
        local = shards.local_part(param)
        if self._is_paused or not self._placement.takes_gradients_from(local.device):
            return
        _check(param)
        cuda_graphs.refuse("a backward pass whose gradients go to the host")
        shards.await_gradient(param)
        gradient = local_gradient(param)
        with self._lock:
            total = self._sum_for(param, local, gradient.dtype)
        total.restart(gradient)
        param.grad = shards.spread_like(param, HostGradient(total))

    def _find(self, key: int) -> Tensor | None:
        return next((param for param in self._tables.params() if id(param) == key), None)

    def _sum_for(self, param: Tensor, local: Tensor, dtype: torch.dtype) -> HostSum:
        strides = layouts.dense_strides(local)
        if total := self._sums.get(id(param)):
            has = (total.device, total.memory.dtype, total.memory.shape, total.memory.stride())
            if has == (local.device, dtype, local.shape, strides):
                return total
        self._placement.check_room(self._tables)
        location = Location(CPU, arena=self._placement.arena_for(local.device))
        link = self._links.get(local.device) or links.Link(local.device)
        find = _weakly(self._find, id(param))
        total = HostSum(location.new(local.shape, strides, dtype, None), link, find)
        self._links[local.device], self._sums[id(param)] = link, total
        return total


def _can_have_gradient(param: Tensor) -> bool:
    is_number = param.is_floating_point() or param.is_complex()
    # The gradient of a weight on the host goes there by itself.
    return is_number and param.is_leaf and not (param.is_inference() or weight.of(param))


def _check(param: Tensor) -> None:
    if shards.is_under_fsdp1(param):
        raise RuntimeError(
            "offload='gradients' cannot be used with FullyShardedDataParallel, which keeps the "
            "gradients in buffers of its own. Use fully_shard, or offload='state'"
        )
    local = shards.local_part(param)
    if not (layouts.is_native(local) or local.is_meta):
        raise RuntimeError(
            f"offload='gradients' cannot take gradients from {local.device}, for which this build "
            "has no kernels. Use offload='state'"
        )


def _weakly(method: Callable[..., Any], *first: object) -> Callable[..., Any]:
    """Calls the method with these first arguments while its object lives, and else gives None."""
    owner, name = weakref.ref(method.__self__), method.__name__  # type: ignore[attr-defined]

    def call(*others: object) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a forward hook must not break a compiled graph
            return None
        alive = owner()
        return None if alive is None else getattr(alive, name)(*first, *others)

    return call


def _remove_hooks(hooked: "dict[int, weakref.ref[Arrivals]]", others: contextlib.ExitStack) -> None:
    others.close()
    while hooked:
        if arrivals := hooked.popitem()[1]():
            arrivals.remove()
