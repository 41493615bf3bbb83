"""What autograd keeps for backward: no weight at all, and most activations only on the host."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .._runtime import links
from .._runtime.torch_internals import version_of
from .._runtime.weak import WeakValues
from .._tensors import layouts
from .._tensors.results import CPU
from .weight import Weight

# A smaller activation is not worth a trip.
SMALLEST_BYTES = 1 << 20


class Saved(Protocol):
    def restore(self) -> Tensor: ...


def is_plain(tensor: Tensor) -> bool:
    """Whether its storage and strides say all about its values."""
    has_own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_odd = has_own_dispatch or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not (is_odd or tensor.is_conj() or tensor.is_neg())


def _check_version(tensor: Tensor, expected: int, shape: torch.Size) -> None:
    """Autograd makes this check itself only where no hook has taken the tensor."""
    if version_of(tensor) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(shape)} is at version {version_of(tensor)}; "
            f"expected version {expected} instead"
        )


class SavedWeight:
    """A view of a weight, which `provide` brings to the device again."""

    def __init__(self, view: Tensor, weight: Weight, provide: Callable[[], Tensor]) -> None:
        self._param, self._version, self._provide = weight.param, version_of(weight.param), provide
        self._view = view.shape, view.stride(), view.storage_offset()

    def restore(self) -> Tensor:
        _check_version(self._param, self._version, self._param.shape)
        return self._provide().detach().as_strided(*self._view)


class Activation:
    """It stays on the device unless it is told to leave."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor.detach(), version_of(tensor)
        self._original = weakref.ref(tensor)
        self._away: tuple[links.Link, Tensor, links.Mark] | None = None
        self._returning: tuple[Tensor, links.Mark] | None = None
        self._earlier: Callable[[], Activation | None] = lambda: None

    def is_of(self, tensor: Tensor) -> bool:
        return self._original() is tensor and version_of(tensor) == self._version

    def leave(self, link: links.Link, earlier: Callable[[], "Activation | None"]) -> None:
        """`earlier` gives the one that left last, which backward will want after this one."""
        values = self._tensor.data
        host = torch.empty_like(values, device=CPU, pin_memory=values.is_cuda)
        with link.lock:
            link.make_room()
            sent = link.send(values, host, links.callers_queue(link.device).run(None))
            link.keep_until(values, sent)
        self._away, self._earlier = (link, host, sent), earlier
        self._tensor.data = values.new_empty(0)  # it still has the version that we must check

    def restore(self) -> Tensor:
        if self._away is None:
            _check_version(self._tensor, self._version, self._tensor.shape)
            return self._tensor
        link, host, _ = self._away
        _check_version(self._tensor, self._version, host.shape)
        (values, arrival), self._returning = self.start_returning(), None
        links.callers_queue(link.device).follow(arrival)
        if earlier := self._earlier():
            earlier.start_returning()
        return values

    def start_returning(self) -> tuple[Tensor, links.Mark]:
        assert self._away is not None
        link, host, sent = self._away
        if self._returning is None:
            (values,), arrival = link.fetch([host], sent)
            self._returning = values, arrival
            link.inward.keep(values)
        return self._returning


class Activations:
    """Those of one forward pass that may leave. They go when the next block begins.

    So what the loss saves after the last block stays, since backward needs that first.
    """

    def __init__(self, link: links.Link) -> None:
        self._link = link
        self._by_id = WeakValues[Activation]()
        self._waiting: list[weakref.ref[Activation]] = []
        self._latest: Callable[[], Activation | None] = lambda: None

    def save(self, tensor: Any) -> Activation:
        if (known := self._by_id.get(id(tensor))) and known.is_of(tensor):
            return known
        saved = self._by_id[id(tensor)] = Activation(tensor)
        can_leave = (
            type(tensor) is Tensor and is_plain(tensor) and tensor.device == self._link.device
        )
        if can_leave and tensor.nbytes >= SMALLEST_BYTES and layouts.is_direct(tensor):
            self._waiting.append(weakref.ref(saved))
        return saved

    def send(self) -> None:
        waiting, self._waiting = self._waiting, []
        for reference in waiting:
            if saved := reference():
                saved.leave(self._link, self._latest)
                self._latest = reference
