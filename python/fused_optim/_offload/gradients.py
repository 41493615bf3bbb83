"""Sending each gradient to the host as soon as backward has made it."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._options.tables import Tables
from .._runtime import cuda_graphs, links, torch_internals
from .._runtime.entry import entry_point
from .._state.location import Location
from .._tensors import layouts, shards
from .._tensors.host_gradient import HostGradient
from .._tensors.host_sum import HostSum
from .._tensors.results import CPU
from .placement import Offloaded


class GradientOffload:
    """Has a hook on each parameter, which takes the first gradient after a zero_grad().

    Autograd adds the later gradients to the HostGradient that the hook leaves in `.grad`.
    """

    def __init__(self, placement: Offloaded) -> None:
        self._placement = placement
        # By id, because torch.utils.swap_tensors refuses a tensor that has a weak reference.
        self._hooked: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._sums: dict[int, HostSum] = {}
        self._links: dict[torch.device, links.Link] = {}
        self._is_paused = False
        # For the hook that first needs host memory.
        self._tables = Tables([], {}, {})
        weakref.finalize(self, _remove_hooks, self._hooked)

    def check_capacity(self, tables: Tables) -> None:
        self._placement.check_capacity(tables)

    def follow(self, tables: Tables) -> None:
        """Hooks the parameters that the groups have now, and lets go of any others."""
        params = {id(param): param for param in tables.params()}
        for key in self._hooked.keys() - params.keys():
            self._hooked.pop(key)[1].remove()
            self._sums.pop(key, None)
        for param, _ in self._hooked.values():
            torch_internals.reattach_hooks(param)
        self.hook([param for key, param in params.items() if key not in self._hooked], tables)

    def hook(self, params: list[Tensor], tables: Tables) -> None:
        for param in params:
            _check(param)
        self._tables = tables
        take = functools.partial(_take_if_alive, weakref.ref(self))
        for param in params:
            if id(param) in self._hooked or not _can_have_gradient(param):
                continue
            is_trained = param.requires_grad
            # torch refuses to hook a frozen parameter, though it keeps the hooks of one.
            handle = param.requires_grad_().register_post_accumulate_grad_hook(take)
            param.requires_grad_(is_trained)
            self._hooked[id(param)] = (param, handle)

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

    @entry_point
    def take(self, param: Tensor) -> None:
        local = shards.local_part(param)
        if self._is_paused or not self._placement.takes_gradients_from(local.device):
            return
        if (gradient := _own_gradient(param)) is None:
            return
        _check(param)
        cuda_graphs.refuse("a backward pass whose gradients go to the host")
        shards.await_gradient(param)
        total = self._sum_for(param, local, gradient.dtype)
        total.restart(gradient)
        param.grad = shards.spread_like(param, HostGradient(total))

    def adopt(self, key: int, values: Tensor) -> None:
        self._hooked[key][0].grad = values

    def _sum_for(self, param: Tensor, local: Tensor, dtype: torch.dtype) -> HostSum:
        self._placement.check_process()
        strides = layouts.dense_strides(local)
        if total := self._sums.get(id(param)):
            has = (total.device, total.memory.dtype, total.memory.shape, total.memory.stride())
            if has == (local.device, dtype, local.shape, strides):
                return total
        self._placement.check_room(self._tables)
        location = Location(CPU, arena=self._placement.arena_for(local.device))
        link = self._links.get(local.device) or links.Link(local.device)
        adopt = functools.partial(_adopt_if_alive, weakref.ref(self), id(param))
        total = HostSum(location.new(local.shape, strides, dtype, None), link, adopt)
        self._links[local.device], self._sums[id(param)] = link, total
        return total


def _own_gradient(param: Tensor) -> Tensor | None:
    """This rank's part of .grad, unless it is on the host already or has to stay where it is."""
    gradient = param.grad
    if gradient is None or gradient.requires_grad:  # create_graph=True has given it a history
        return None
    if spec := shards.spec_of(param):
        if getattr(gradient, "placements", None) != spec.placements:  # the step has to reduce it
            return None
    elif torch_internals.is_view(gradient):  # of somebody's buffer, such as a bucket of DDP's
        return None
    local: Tensor = torch_internals.awaited(shards.local_part(gradient))
    is_plain = type(local) is Tensor and local.layout == torch.strided and not local.is_nested
    return local if is_plain and local.numel() > 0 else None


def _can_have_gradient(param: Tensor) -> bool:
    is_number = param.is_floating_point() or param.is_complex()
    return is_number and param.is_leaf and not param.is_inference()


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


def _take_if_alive(owner: "weakref.ref[GradientOffload]", param: Tensor) -> None:
    if offload := owner():
        offload.take(param)


def _adopt_if_alive(owner: "weakref.ref[GradientOffload]", key: int, values: Tensor) -> None:
    if (offload := owner()) is None:
        raise RuntimeError(
            "This gradient is in the host memory of an optimizer that is gone, so its .data cannot "
            "be replaced. Call zero_grad() first, or assign to .grad itself"
        )
    offload.adopt(key, values)


def _remove_hooks(hooked: dict[int, tuple[Tensor, RemovableHandle]]) -> None:
    for _, handle in hooked.values():
        handle.remove()
