"""The slow path of a step, for parameters that the kernels cannot take as they stand."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from . import _C, _capture, _formats, _groups, _shards, _state, _state_checks, _tensors
from ._home import Home
from ._random_ids import RandomIds

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer

# Weights, gradient, state, whether those stand for complex tensors, and the route.
Resolved = tuple[Tensor, Tensor, _state.Entry, bool, _C.Route]


class Resolver:
    """Raises the reason, or makes what is missing: new state, moved state, dense stand-ins.

    Nothing of the user's changes until the whole step has proved valid and `commit` is called.
    """

    def __init__(self, optimizer: "FusedOptimizer", random_ids: RandomIds) -> None:
        self._optimizer = optimizer
        self._random_ids = random_ids
        self._staged: list[tuple[Tensor, tuple[str, ...], _state.Entry, Home]] = []
        self._stand_ins = _tensors.StandIns()

    def __call__(self, group_index: int, index: int, names: tuple[str, ...]) -> Resolved:
        group = self._optimizer.param_groups[group_index]
        param = group["params"][index]
        what = _groups.describe(group, group_index, index)
        self._optimizer._check_param(param, group, what)
        placement = self._optimizer._placement
        anywhere = placement is not None and placement.takes_any_device

        local = _shards.local_part(param)
        _tensors.check_writable(local, what, anywhere)
        grad = _local_gradient(param, what) if _shards.is_sharded(param) else param.grad
        _check_gradient(local, grad, f"the gradient of {what}")
        weights = self._stand_ins.of(local)
        grad = _conformed(grad, weights)
        entry, home = self._state_for(param, group, names, what)
        state = {key: _tensors.as_real(_shards.local_part(value)) for key, value in entry.items()}
        weights, grad = _tensors.as_real(weights), _tensors.as_real(grad)
        return weights, grad, state, param.is_complex(), home.route

    @property
    def has_stand_ins(self) -> bool:
        return bool(self._stand_ins)

    @property
    def has_changes(self) -> bool:
        return bool(self._staged or self._stand_ins)

    def commit(self) -> None:
        self._stand_ins.write_back()
        for param, names, built, home in self._staged:
            entry = self._optimizer.state.setdefault(param, {})
            for key in _formats.keys_of(names) & entry.keys():
                del entry[key]
            entry.update(built)
            self._optimizer._note_home(param, home, built)

    def _state_for(
        self, param: Tensor, group: _groups.Group, names: tuple[str, ...], what: str
    ) -> tuple[_state.Entry, Home]:
        optimizer = self._optimizer
        entry = live = optimizer.state.get(param, {})
        schema = optimizer._schema.for_group(group)
        if isinstance(live, dict):
            entry = _formats.without_replaced(live, schema.buffers)
        _state_checks.check_entry(entry, param, schema, optimizer._needs_count(group), what)
        count = optimizer._step_count(entry, group)
        if not isinstance(count, Tensor) or count.is_cpu:
            _state_checks.check_count(count, what)
        precision = optimizer._precision_of(group)
        optimizer._warn_if_updates_are_lost(precision, param.dtype)
        format = _formats.format_for(param, precision, what)

        home = optimizer._home_of(param, group)
        if home.route != _C.Route.RESIDENT:
            _capture.refuse(f"the update of {what}, whose state is on the host")

        initial = optimizer._initial_values(group)
        builder = _state.Builder(param, entry, schema, lambda _: True, home, initial)
        built = builder.build(format, names, count, self._random_ids)
        if any(built.get(key) is not live.get(key) for key in _formats.keys_of(names)):
            if _capture.is_running():
                raise RuntimeError(
                    f"{what} has no state on its device yet, and a CUDA graph would reset it on "
                    "every replay: take one step before capturing"
                )
            self._staged.append((param, names, built, home))
        else:
            optimizer._note_home(param, home, built)
        return built, home


def _local_gradient(param: Any, what: str) -> Tensor:
    """Tensor parallelism leaves some gradients as partial sums, or cut otherwise."""
    grad = param.grad
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"{what} has placements {param.placements}; a weight cannot be partial")
    if getattr(grad, "device_mesh", None) != param.device_mesh:
        raise ValueError(f"{what} is a DTensor, but its gradient is not one on the same mesh")
    if grad.placements != param.placements:
        grad = grad.detach().redistribute(placements=param.placements)
    local: Tensor = _shards.local_part(grad)
    return local


def _check_gradient(weights: Tensor, grad: Tensor, what: str) -> None:
    _tensors.check_readable(grad, what, anywhere=True)
    _tensors.check_floating(grad, what)
    for name, given, expected in (
        ("shape", tuple(grad.shape), tuple(weights.shape)),
        ("device", grad.device, weights.device),
    ):
        if given != expected:
            raise ValueError(f"{what} has {name} {given}, but the parameter has {expected}")
    if grad.is_complex() != weights.is_complex():
        raise TypeError(f"{what} has dtype {grad.dtype}, but the parameter has {weights.dtype}")


def _conformed(grad: Tensor, weights: Tensor) -> Tensor:
    dtype, widest = _tensors.readable_dtype(grad), _formats.Encoding.PLAIN.dtype(weights)
    return _tensors.conform(grad, weights, widest if dtype.itemsize > widest.itemsize else dtype)
