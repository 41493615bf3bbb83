"""What `.grad` holds while the gradient's values are in host memory."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_internals
from .._runtime.entry import never_compiled
from .host_sum import HostSum

_aten = torch.ops.aten
# Some of Tensor's members are not operators, and so may go round __torch_dispatch__. These read
# only what a HostGradient has too, or call an operator. So do the tests whose names start "is_".
_FOLLOWED = """
    H T device dim dtype element_size get_device grad grad_dtype grad_fn has_names itemsize layout
    name names nbytes ndim ndimension nelement numel requires_grad shape storage_offset volatile
    bfloat16 bool byte cdouble cfloat char double float half int long short type new new_tensor
    cpu cuda ipu mtia xpu
"""


class HostGradient(Tensor):
    """A tensor on the parameter's device that has no memory there.

    An operation of torch runs on a temporary copy, which goes back if the operation wrote to it.
    Adding, zeroing and the L2 norm need no such copy, and a view is another HostGradient.
    """

    remedy = (
        "With offload='gradients' the values of .grad are in host memory. Use a .clone() of the "
        "gradient, leave clipping to max_grad_norm, or choose offload='state'"
    )
    host_sum: HostSum
    generation: int

    def __new__(cls, total: HostSum, view: Tensor | None = None) -> "HostGradient":
        """`view` has the shape, the strides and the offset of some part of the sum."""
        like = total.memory if view is None else view
        offset = 0 if view is None else int(view.storage_offset())
        self: HostGradient = torch_internals.make_wrapper(cls, like, offset, total.device)
        self.host_sum, self.generation = total, total.generation
        return self

    __torch_function__ = torch_internals.no_torch_function

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.name() == "c10d::allreduce_":
            return _all_reduced(op, args)
        # Nothing tells what another collective or a custom op writes, or when.
        # A new sparse tensor would keep the temporary copy as its values.
        is_kept = re.search(r"sparse_\w+_tensor", op.name())
        if op.namespace != "aten" or torch.Tag.inplace_view in op.tags or is_kept:
            raise _refusal(op)
        for attempt in (_without_a_copy, _decomposed, _view, _one_by_one):
            if (result := attempt(op, args, kwargs)) is not NotImplemented:
                return result
        return _on_copies(op, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """This object turns into an alias of `values`. Module.to() converts gradients this way."""
        if not (isinstance(values, HostGradient) and _place_of(values) == _place_of(self)):
            _turn_into(self, values.detach())

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"HostGradient({self.clone() if _is_current(self) else 'discarded'})"

    def tolist(self) -> Any:
        return self.clone().tolist()

    def untyped_storage(self) -> torch.UntypedStorage:
        """torch.compile asks for this, to learn its size and which tensors share it."""
        storage = super().untyped_storage()
        storage.__class__ = _EmptyStorage
        return storage

    def _refuse_memory(self, *_: object, **__: object) -> Any:
        raise RuntimeError(f"This gradient has no memory on {self.device}. {self.remedy}")

    storage = share_memory_ = __dlpack__ = _refuse_memory
    __cuda_array_interface__ = property(_refuse_memory)


class _EmptyStorage(torch.UntypedStorage):
    """It tells its size and its device, and refuses all else."""

    def __getattribute__(self, name: str) -> Any:
        is_known = name.startswith("_") or name in ("nbytes", "size", "element_size", "device")
        return super().__getattribute__(name) if is_known else self._refuse()

    def _refuse(self, *_: object) -> Any:
        raise RuntimeError(f"This gradient's storage has no memory. {HostGradient.remedy}")

    __getitem__ = __setitem__ = __reduce__ = _refuse

    def __repr__(self) -> str:
        return "<the storage of a HostGradient>"


def _refuse_unknown_members() -> None:
    """Those that need memory, such as data_ptr, and any that a later release of torch adds."""
    known, refuse = {*_FOLLOWED.split(), *vars(HostGradient)}, HostGradient.share_memory_
    for name, member in torch_internals.compiled_members().items():
        if name not in known and not name.startswith("is_"):
            setattr(HostGradient, name, refuse if callable(member) else property(refuse))


_refuse_unknown_members()


def is_whole(tensor: object) -> bool:
    """Whether it is a HostGradient that stands for all of a sum, laid out as the sum is."""
    if not (isinstance(tensor, HostGradient) and _is_current(tensor)):
        return False
    memory = tensor.host_sum.memory
    return tensor.shape == memory.shape and tensor.stride() == memory.stride()


def sum_of(gradient: Any, what: str = "This gradient") -> HostSum:
    if not _is_current(gradient):
        raise RuntimeError(
            f"{what} is gone: a later backward pass has reused its host memory, or failed while "
            "writing there. With offload='gradients', keep a .clone() of a gradient that you need "
            "after zero_grad(), and call zero_grad() after a failure"
        )
    total: HostSum = gradient.host_sum
    return total


def memory_of(gradient: object) -> Tensor | None:
    """Waits for a whole HostGradient, and gives its values. None for anything else."""
    return sum_of(gradient).settle()[0] if is_whole(gradient) else None


@contextlib.contextmanager
def edited(gradient: Tensor) -> Iterator[Tensor]:
    """The gradient as a plain tensor, which the block may write to."""
    if not isinstance(gradient, HostGradient):
        yield gradient
        return
    whole = sum_of(gradient).fetch()
    yield _part_of(whole, gradient)
    sum_of(gradient).replace(whole)


def _is_current(gradient: HostGradient) -> bool:
    gradient.host_sum.check_process()
    return gradient.generation == gradient.host_sum.generation


def _part_of(whole: Tensor, gradient: Tensor) -> Tensor:
    return whole.as_strided(gradient.shape, gradient.stride(), gradient.storage_offset())


def _place_of(gradient: HostGradient) -> tuple[object, ...]:
    part = gradient.shape, gradient.stride(), gradient.storage_offset()
    return gradient.host_sum, gradient.generation, part


def _turn_into(gradient: HostGradient, alias: Tensor) -> None:
    """torch can swap the contents of two tensors only while no parameter or view refers to them."""
    param = gradient.host_sum.find_param()
    owner = param if param is not None and param.grad is gradient else None
    try:
        if owner is not None:
            owner.grad = alias  # which raises unless it fits the parameter
            owner.grad = None
        if torch_internals.is_held_by_cpp(gradient):
            raise RuntimeError(
                "The .data of this gradient cannot be replaced, because a view of the gradient "
                "exists or its optimizer is gone. Call zero_grad() first, or assign to .grad "
                f"itself. {HostGradient.remedy}"
            )
        own = {k: v for k, v in vars(gradient).items() if k not in ("host_sum", "generation")}
        torch.utils.swap_tensors(gradient, alias.requires_grad_(gradient.requires_grad))
        vars(gradient).update(own)
    finally:
        if owner is not None:
            owner.grad = gradient


def _all_reduced(op: Any, args: Any) -> Any:
    """It waits even if the caller would not, because the copy has to go back to the host."""
    with contextlib.ExitStack() as stack:
        copies = [stack.enter_context(edited(each)) for each in args[0]]
        torch_internals.all_reduce_now(op, copies, args)
    return args[0], torch_internals.finished_work(args[0])


def _without_a_copy(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs or not args or not is_whole(gradient := args[0]):
        return NotImplemented
    if op is _aten.zero_.default:
        sum_of(gradient).zero()
        return gradient
    if op is _aten.add_.Tensor and type(other := args[1]) is Tensor:  # as autograd accumulates
        kinds = {(each.layout, each.shape, each.dtype, each.device) for each in (gradient, other)}
        if len(kinds) == 1:
            sum_of(gradient).add(other)
            return gradient
    if op is _aten.linalg_vector_norm.default and args[1:] in ((), (2,)):
        return sum_of(gradient).norm().to(gradient.dtype.to_real())
    return NotImplemented


def _decomposed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """In inference mode, ops such as `to` come here before torch has decided whether they copy."""
    return op.decompose(*args, **kwargs) if op.is_view else NotImplemented


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not (op.is_view and isinstance(gradient := args[0], HostGradient)):
        return NotImplemented
    total = sum_of(gradient)

    outline = _part_of(torch.empty_like(total.memory, device="meta"), gradient)
    views = op(outline, *args[1:], **kwargs)
    return torch_internals.map_instances(Tensor, lambda view: _standing_for(view, total, op), views)


def _standing_for(view: Tensor, total: HostSum, op: Any) -> Tensor:
    if view.dtype != total.memory.dtype or view.is_conj() or view.is_neg():
        raise _refusal(op)
    return HostGradient(total, view)


def _refusal(op: Any) -> RuntimeError:
    return RuntimeError(f"{op} cannot take this gradient. {HostGradient.remedy}")


def _one_by_one(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An op on lists, such as a GradScaler's, would otherwise fetch all gradients at once."""
    if "_foreach_" not in op.name() or not isinstance(args[0], list) or len(args[0]) < 2:
        return NotImplemented
    results = [
        op(*([each[at]] if isinstance(each, list) else each for each in args), **kwargs)
        for at in range(len(args[0]))
    ]
    return None if results[0] is None else [result for (result,) in results]


def _on_copies(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    copies: dict[HostSum, Tensor] = {}
    parts: dict[int, tuple[Tensor, HostGradient]] = {}

    def fetch(gradient: HostGradient) -> Tensor:
        if (total := sum_of(gradient)) not in copies:
            copies[total] = total.fetch()
        part = _part_of(copies[total], gradient)
        parts[id(part)] = part, gradient
        return part

    def stand_in(result: Tensor) -> Tensor:
        """Some ops, such as unsafe_split, return views and do not declare it."""
        if id(result) in parts:
            return parts[id(result)][1]
        for total, copy in copies.items():
            if torch_internals.have_same_storage(result, copy):
                return _standing_for(result, total, op)
        return result

    plain_args, plain_kwargs = torch_internals.map_instances(HostGradient, fetch, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if any(part.shape != gradient.shape for part, gradient in parts.values()):  # out= resizes
        raise _refusal(op)
    written = torch_internals.written_by(op, args, kwargs)
    for total in dict.fromkeys(sum_of(each) for each in written if isinstance(each, HostGradient)):
        total.replace(copies[total])
    return torch_internals.map_instances(Tensor, stand_in, result)
