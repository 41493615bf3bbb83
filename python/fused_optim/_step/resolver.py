"""The slow path of a step, for parameters that the kernels cannot take as they stand."""

import torch
from torch import Tensor

from .. import _C
from .._options.groups import describe
from .._options.tables import Tables
from .._sharding import gradients
from .._state import formats, geometry, gpu_room
from .._state.builder import Entry
from .._state.random_ids import RandomIds
from .._state.store import Staged
from .._tensors import host_gradient, layouts, shards
from . import sparse
from .core import Core
from .request import StepRequest

# Weights, gradient, state, whether those stand for complex tensors, and the route.
Resolved = tuple[Tensor, Tensor, Entry, bool, _C.Route]


class Resolver:
    """Raises the reason, or makes what is missing: new state, moved state, dense stand-ins.

    Nothing of the user's changes until the whole step has proved valid and `commit` is called.
    """

    def __init__(self, core: Core, tables: Tables, request: StepRequest) -> None:
        self._core, self.tables, self._request = core, tables, request
        selection = request.selection
        self._random_ids = selection.random_ids if selection else RandomIds.of_tables(tables)
        self._staged: list[Staged] = []
        self._stand_ins = layouts.StandIns()
        self._reached: set[int] = set()

    def __call__(self, group_index: int, index: int) -> Resolved:
        core, group = self._core, self.tables.groups[group_index]
        param, what = group["params"][index], describe(group, group_index, index)
        core.spec.check_param(param, group, self.tables.defaults, what)

        local = shards.part_to_write(param)
        layouts.check_writable(local, what, core.placement.takes_any_device)
        grad = gradients.local_gradient(param, self._gradient_of(param), what)
        precision, rows = core.store.precision_of(group, self.tables), None
        if getattr(grad, "layout", None) == torch.sparse_coo:
            grad = sparse.summed(core, local, grad, f"the gradient of {what}")
            _check_likeness(local, grad, f"the gradient of {what}")
            if sparse.leaves_other_rows(core, param, group, precision):
                rows, grad = grad.indices(), grad.values()
            else:
                grad = grad.to_dense()
        else:
            _check_gradient(local, grad, f"the gradient of {what}")
        if rows is None:
            strides = geometry.kernel_strides(param, precision.may_be_random)
            weights = self._stand_ins.of(local, strides)
        else:
            weights = self._stand_ins.of_rows(local, rows)
        with gpu_room.explaining(core.store, self.tables, param, self._staged):
            staged = core.store.stage(param, group, self.tables, self._random_ids, what)
        grad = _conformed(grad, weights)
        if isinstance(grad, host_gradient.HostGradient):
            meets_state = staged.location.device.type == "cpu" and not grad.is_complex()
            grad = grad if meets_state and host_gradient.is_whole(grad) else grad.clone()
        if staged.replaces is not None:
            self._staged.append(staged)
        state = {key: shards.local_part(value) for key, value in staged.built.items()}
        if rows is not None:
            arrays = state.keys() - formats.COUNTERS
            state |= {key: self._stand_ins.of_rows(state[key], rows) for key in arrays}
        state = {key: layouts.as_real(value) for key, value in state.items()}
        weights, grad = layouts.as_real(weights), layouts.as_real(grad)
        return weights, grad, state, param.is_complex(), staged.location.route

    def join_remaining_collectives(self) -> None:
        """After an error, since the other ranks go on to redistribute the later gradients."""
        for param in self.tables.params():
            if id(param) not in self._reached:
                self._gradient_of(param)

    @property
    def has_stand_ins(self) -> bool:
        return bool(self._stand_ins)

    @property
    def has_changes(self) -> bool:
        return bool(self._staged or self._stand_ins)

    def discard(self) -> None:
        """Frees the new state at once, since an error's frames may keep this object alive."""
        self._staged.clear()

    def commit(self) -> None:
        self._stand_ins.write_back()
        for staged in self._staged:
            self._core.store.commit(staged, self.tables)

    def _gradient_of(self, param: Tensor) -> Tensor | None:
        self._reached.add(id(param))
        grad: Tensor | None = gradients.redistributed(param, self._request.gradient_of(param))
        return grad


def _check_gradient(weights: Tensor, grad: Tensor, what: str) -> None:
    if isinstance(grad, host_gradient.HostGradient):
        host_gradient.sum_of(grad, what)
    else:
        layouts.check_readable(grad, what, anywhere=True)
    layouts.check_floating(grad, what)
    _check_likeness(weights, grad, what)


def _check_likeness(weights: Tensor, grad: Tensor, what: str) -> None:
    for name, given, expected in (
        ("shape", tuple(grad.shape), tuple(weights.shape)),
        ("device", grad.device, weights.device),
    ):
        if given != expected:
            raise ValueError(f"{what} has {name} {given}, but the parameter has {expected}")
    if grad.is_complex() != weights.is_complex():
        raise TypeError(f"{what} has dtype {grad.dtype}, but the parameter has {weights.dtype}")


def _conformed(grad: Tensor, weights: Tensor) -> Tensor:
    dtype, widest = layouts.readable_dtype(grad), formats.plain_dtype(weights)
    return layouts.conform(grad, weights, widest if dtype.itemsize > widest.itemsize else dtype)
