"""The slow path of a step, for parameters that the kernels cannot take as they stand."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _groups, _state, _tensors

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer


class Resolver:
    """Raises the reason, or makes what is missing: new state, moved state, dense stand-ins.

    Nothing of the user's changes until the whole step has proved valid and `commit` is called.
    """

    def __init__(self, optimizer: "FusedOptimizer", takes_norms: bool) -> None:
        self._optimizer = optimizer
        self._takes_norms = takes_norms
        self._staged: list[tuple[Tensor, _state.Entry]] = []
        self.stand_ins = _tensors.StandIns()

    def __call__(self, group_index: int, index: int, keys: tuple[str, ...]) -> tuple[Tensor, ...]:
        group = self._optimizer.param_groups[group_index]
        param = group["params"][index]
        what = _groups.describe(group, group_index, index)
        if _tensors.is_sharded(param):
            self._check_sharded(param, what)

        local = _tensors.local_part(param)
        _tensors.check_writable(local, what)
        weights = self.stand_ins.of(local)
        grad = _gradient_for(weights, _tensors.local_part(param.grad), f"the gradient of {what}")
        entry = self._state_for(param, weights, group, keys, what)
        tensors = (weights, grad, entry["step"], *(entry[key] for key in keys))
        return tuple(_tensors.as_real(_tensors.local_part(tensor)) for tensor in tensors)

    def commit(self) -> None:
        for param, changes in self._staged:
            self._optimizer.state.setdefault(param, {}).update(changes)

    def _check_sharded(self, param: Any, what: str) -> None:
        if self._takes_norms:
            raise NotImplementedError(
                f"{what} is a DTensor, and this step needs a norm or an overflow check across "
                "ranks, which is not supported"
            )
        placements = getattr(param.grad, "placements", None)
        if placements != param.placements:
            raise ValueError(
                f"{what} has placements {param.placements}, but its gradient has {placements}"
            )

    def _state_for(
        self, param: Tensor, weights: Tensor, group: _groups.Group, keys: tuple[str, ...], what: str
    ) -> _state.Entry:
        entry = self._optimizer.state.get(param, {})
        _state.check_entry(entry, param, keys, self._optimizer._schema.required_buffers, what)

        dtype = _state.buffer_dtype(param)
        unready = [key for key in keys if not _is_ready(entry.get(key), weights, dtype)]
        if not unready and _state.is_ready_step(entry.get("step"), param):
            return dict(entry)
        if _tensors.is_capturing():
            raise RuntimeError(
                f"{what} has no state on its device yet, and a CUDA graph would reset it on every "
                "replay: take one step before capturing"
            )

        count = self._optimizer._step_count(entry, group)
        if not isinstance(count, Tensor) or count.is_cpu:
            _state.check_count(count, what)
        changes = {"step": _state.new_step(param, count)}
        for key in unready:
            if entry.get(key) is None:
                changes[key] = _state.new_buffer(param)
            else:
                changes[key] = _state.copy_of_buffer(entry[key], param)
        self._staged.append((param, changes))
        return {**entry, **changes}


def _is_ready(buffer: Tensor | None, weights: Tensor, dtype: torch.dtype) -> bool:
    local = _tensors.local_part(buffer)
    return local is not None and local.dtype == dtype and _tensors.is_laid_out_like(local, weights)


def _gradient_for(weights: Tensor, grad: Tensor, what: str) -> Tensor:
    _tensors.check_readable(grad, what)
    _tensors.check_floating(grad, what)
    for name, given, expected in (
        ("shape", tuple(grad.shape), tuple(weights.shape)),
        ("device", grad.device, weights.device),
    ):
        if given != expected:
            raise ValueError(f"{what} has {name} {given}, but the parameter has {expected}")
    if grad.is_complex() != weights.is_complex():
        raise TypeError(f"{what} has dtype {grad.dtype}, but the parameter has {weights.dtype}")
    dtype, widest = _tensors.readable_dtype(grad), _state.buffer_dtype(weights)
    return _tensors.conform(grad, weights, widest if dtype.itemsize > widest.itemsize else dtype)
