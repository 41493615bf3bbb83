"""How much memory a way of training needs. The package gives this name to the function."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._optimizers.adam import FusedAdamW
from .._optimizers.base import FusedOptimizer, core_of, spec_of
from .._optimizers.muon_groups import muon_groups
from .._options import offload, sizes
from .._options.tables import Tables
from .._runtime import links
from .._state import formats
from .._tensors import shards
from .._weights import blocks, modules


class Estimate(TypedDict):
    gpu_bytes: int
    host_bytes: int
    file_bytes: int  # in the `state_dir` of an offload


def estimate(
    model: Module,
    optimizer: type[FusedOptimizer] | str = FusedAdamW,
    *,
    weights: str | None = None,
    **options: Any,
) -> Estimate:
    """The bytes of a model's weights, gradients and optimizer state. Activations are extra.

    Nothing is allocated, so the model may be on the meta device. With `offload="auto"`, all the
    state counts as on the GPU.

    Args:
        model: its frozen parameters get no gradients and no state.
        optimizer: one of this package's classes, a `@rule`, or a name such as "adamw". FusedMuon
            gets the groups of `muon_groups`.
        weights: "gpu", or "host" for `offload_weights`. By default, where the model has them now.
            With "host", the GPU's share is the most that the travelling blocks take at once.
        **options: the optimizer's keywords.

    >>> model = torch.nn.Linear(10_000, 10_000, bias=False, device="meta", dtype=torch.bfloat16)
    >>> estimate(model, state_dtype="int8", offload="gradients")
    {'gpu_bytes': 200000000, 'host_bytes': 612500008, 'file_bytes': 0}
    """
    if not isinstance(model, Module):
        raise TypeError(f"estimate takes the model itself, not a {type(model).__name__}")
    if any(map(shards.is_sharded, model.parameters())):
        raise ValueError("estimate takes a model before it is sharded. Divide by the ranks")
    place = ("host" if modules.streamer_of(model) else "gpu") if weights is None else weights
    if not isinstance(place, str) or (place := place.strip().lower()) not in ("gpu", "host"):
        raise ValueError(f"Invalid weights: {weights!r}; expected 'gpu' or 'host'")

    state, where = _state_of(model, optimizer, options)
    own = sum(param.nbytes for param in model.parameters())
    gradients = _gradient_bytes(model.parameters())
    gpu, host, offloaded = sum(buffer.nbytes for buffer in model.buffers()), 0, sum(state)
    if place == "host":
        gpu, host = gpu + _travelling_bytes(model), own + gradients
    else:
        kept, leaving = _kept_on_gpu(state, where), gradients * bool(where and where.gradients)
        gpu, offloaded = gpu + own + gradients - leaving + kept, offloaded + leaving - kept
    files = offloaded if where and where.state_dir else 0
    return {"gpu_bytes": gpu, "host_bytes": host + offloaded - files, "file_bytes": files}


def _state_of(
    model: Module, given: Any, options: dict[str, Any]
) -> tuple[list[int], offload.Offload | None]:
    """The bytes of each parameter's state, and where the optimizer would put them."""
    from ..integrations._names import optimizer_class  # which traces the rules of `extras`

    cls, trained = optimizer_class(given), [p for p in model.parameters() if p.requires_grad]
    groups = muon_groups(model) if spec_of(cls).iterates else [{"params": trained}]
    for group in groups:
        group["params"] = [Parameter(torch.empty_like(p, device="meta")) for p in group["params"]]
    # A real optimizer would make its directory.
    options, asked = dict(options), offload.parse(options.get("offload"))
    directory = (asked and asked.state_dir) or options.get("state_dir")
    if asked:
        options["offload"] = dataclasses.replace(asked, state_dir=None)
    if "state_dir" in options:
        options["state_dir"] = None
    made: Any = cls
    optimizer = made(groups or [{"params": []}], **options)
    core, tables = core_of(optimizer), Tables.of(optimizer)
    state = [
        formats.format_for(param, core.store.precision_of(group, tables), "it").bytes_for(param)
        for group in tables.groups
        for param in group["params"]
    ]
    where = core.placement.offload
    return state, where and dataclasses.replace(where, state_dir=directory)


def _gradient_bytes(params: Iterable[Tensor]) -> int:
    return sum(p.numel() * (p.grad_dtype or p.dtype).itemsize for p in params if p.requires_grad)


def _kept_on_gpu(state: list[int], where: offload.Offload | None) -> int:
    given = where.gpu_state_bytes if where and where.gpu_state_bytes != "auto" else None
    kept, budget = 0, sizes.bytes_in(given, "gpu_state_bytes")
    for size in state:
        kept += size if kept + size <= budget else 0
    return kept


def _travelling_bytes(model: Module) -> int:
    """At the worst point of backward: a block, those fetched ahead, and gradients under way."""
    streamer = modules.streamer_of(model)
    whole = streamer.survey.whole if streamer else set(blocks.chosen(model, None))
    params = {m: list(m.parameters(m in whole)) for m in blocks.outer_modules(model, whole)}
    size = {module: sum(p.nbytes for p in own) for module, own in params.items() if own}
    order, usual = list(size)[::-1], blocks.usual_bytes(size, whole)
    staying = set(blocks.first_within(streamer.gpu_bytes if streamer else 0, size))
    most = 0
    for at, module in enumerate(order):
        present = {module, *blocks.ahead(order[at + 1 :], size, usual), *staying}
        largest = max(_gradient_bytes([param]) for param in params[module])
        gradients = _gradient_bytes(params[module]) + largest  # which is copied as it leaves
        most = max(most, sum(size[each] for each in present) + gradients)
    largest = max((_gradient_bytes([param]) for param in model.parameters()), default=0)
    in_flight = min(
        max(links.BYTES_IN_FLIGHT, usual) + largest, _gradient_bytes(model.parameters())
    )
    return most + in_flight + links.BUFFERS * min(links.CHUNK_BYTES, largest)
