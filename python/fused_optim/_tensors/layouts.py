"""Why the kernels cannot take a tensor, or the stand-in that they can."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _C
from .._runtime.torch_internals import is_zero_tensor

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Where the kernels run. ROCm's torch calls its GPUs cuda too, and only a HIP build takes those.
_HAS_TORCHS_VENDOR = bool(torch.version.hip) == (_C.GPU_PLATFORM == "HIP")
NATIVE_DEVICES = ("cpu", "cuda") if _HAS_TORCHS_VENDOR else ("cpu",)
# By the package of a tensor's class.
_REMEDIES = {
    "torchao": "The state of torchao's optimizers loads into what fused_optim.convert makes of "
    "them. A quantised weight cannot be trained: freeze it, or load the model without quantisation"
}


class SparseError(RuntimeError):
    """A tensor of layout sparse_coo, for a caller that can do something about that."""


def is_native(tensor: Tensor) -> bool:
    return tensor.device.type in NATIVE_DEVICES


def kernel_device(tensor: Tensor) -> torch.device:
    return tensor.device if is_native(tensor) else torch.device("cpu")


def check_readable(tensor: object, what: str, anywhere: bool = False) -> None:
    """Raises unless `tensor` holds plain values in memory, one for each index.

    With `anywhere`, that may be the memory of a device that has no kernels.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(tensor).__name__}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        remedy = getattr(tensor, "remedy", _REMEDIES.get(type(tensor).__module__.partition(".")[0]))
        remedy = f". {remedy}" if remedy else ""
        raise TypeError(f"{what} is a {type(tensor).__name__}; expected a plain tensor{remedy}")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "a nested tensor" if tensor.is_nested else f"of layout {tensor.layout}"
        error = SparseError if tensor.is_sparse else RuntimeError
        raise error(f"{what} is {kind}; sparse and other such tensors are not supported")
    if tensor.is_meta:
        raise ValueError(f"{what} is on the meta device; expected cpu or cuda")
    if not (anywhere or is_native(tensor)):
        raise ValueError(
            f"{what} is on {tensor.device}, for which this build has no kernels. Only CPUAdam "
            "and other optimizers with offload='state' take parameters there"
        )
    if tensor.numel() > 0:
        last = sum((size - 1) * stride for size, stride in _dimensions(tensor))
        needed = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
        if (held := tensor.untyped_storage().nbytes()) < needed:
            raise RuntimeError(f"{what} has been freed: its storage has {held} of {needed} bytes")


def check_floating(tensor: Tensor, what: str) -> None:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(
            f"{what} has dtype {tensor.dtype}; expected a floating-point or complex one"
        )


def check_writable(tensor: Tensor, what: str, anywhere: bool = False) -> None:
    """As check_readable, and each index must have a float of its own."""
    check_readable(tensor, what, anywhere)
    check_floating(tensor, what)
    if tensor.dtype.to_real() not in _KERNEL_DTYPES:
        raise TypeError(f"{what} has dtype {tensor.dtype}; expected one of 16 bits or more")
    if is_zero_tensor(tensor):
        raise ValueError(f"{what} is a ZeroTensor, which cannot be written; clone it")
    if _overlaps_itself(tensor):
        raise ValueError(
            f"{what} overlaps itself in memory (shape {tuple(tensor.shape)}, "
            f"strides {tensor.stride()}), so it cannot be written; clone it"
        )


def is_direct(tensor: Tensor) -> bool:
    """Whether the tensor's memory is one unbroken run of exactly its values."""
    return _is_dense(tensor) and not _is_lazy(tensor)


def is_laid_out_like(tensor: Tensor, model: Tensor) -> bool:
    is_alike = tensor.device == model.device and tensor.shape == model.shape
    return is_alike and has_strides(tensor, model.stride())


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Whether the tensor's memory holds each value at the offset that those strides give."""
    triples = zip(tensor.shape, tensor.stride(), strides, strict=True)
    is_same = tensor.numel() == 0 or all(size == 1 or own == other for size, own, other in triples)
    return is_same and not _is_lazy(tensor)


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Those of a copy without gaps, whose dimensions keep their order."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor.detach(), device="meta").stride()


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Of a dense tensor whose dimensions lie in that order, from the outermost."""
    strides, run = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim], run = run, run * max(shape[dim], 1)
    return tuple(strides)


def readable_dtype(tensor: Tensor) -> torch.dtype:
    """The tensor's dtype if the kernels know that. 8-bit floats are read through float32."""
    return tensor.dtype if tensor.dtype.to_real() in _KERNEL_DTYPES else torch.float32


def copy_like(tensor: Tensor, model: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense copy of `tensor` on the device of `model`, with its dimensions in the same order."""
    return torch.empty_like(model.detach(), dtype=dtype).copy_(tensor.detach().resolve_neg())


def conform(tensor: Tensor, model: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` if it has that dtype and the layout of the dense `model`; otherwise such a copy."""
    if tensor.dtype == dtype and is_laid_out_like(tensor, model):
        return tensor
    return copy_like(tensor, model, dtype)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


class StandIns:
    """Dense copies of tensors that the kernels cannot write in place."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._rows: list[tuple[Tensor, tuple[Tensor, ...], Tensor]] = []

    def __bool__(self) -> bool:
        return bool(self._pairs or self._rows)

    def of(self, tensor: Tensor, strides: Sequence[int] | None = None) -> Tensor:
        """The tensor itself if the kernels can write it in place, and otherwise its stand-in.

        Either has `strides`, if those are given.
        """
        strides = dense_strides(tensor) if strides is None else strides
        if has_strides(tensor, strides) and is_native(tensor):
            return tensor
        device = kernel_device(tensor)
        stand_in = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
        self._pairs.append((tensor, stand_in.copy_(tensor.detach())))
        return self._pairs[-1][1]

    def of_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        """A stand-in for the part of the tensor that a coalesced sparse tensor's indices name."""
        index = tuple(indices.to(tensor.device))
        self._rows.append((tensor, index, tensor.detach()[index].resolve_conj().contiguous()))
        return self._rows[-1][2]

    def write_back(self) -> None:
        for original, index, stand_in in self._rows:
            original.data[index] = stand_in
        for original, stand_in in self._pairs:
            original.data.copy_(stand_in)


def _is_lazy(tensor: Tensor) -> bool:
    """Whether the tensor's values differ from what its memory holds, or it has no memory."""
    return tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor)


def _dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """Size and stride of each dimension whose stride matters."""
    return [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1]


def _is_dense(tensor: Tensor) -> bool:
    run = 1
    for size, stride in sorted(_dimensions(tensor), key=lambda pair: pair[1]):
        if stride != run:
            return tensor.numel() == 0
        run *= size
    return True


def _overlaps_itself(tensor: Tensor) -> bool:
    dimensions = sorted(_dimensions(tensor), key=lambda pair: pair[1])
    reach, interleaved = 0, False
    for size, stride in dimensions:
        interleaved |= stride <= reach
        reach += (size - 1) * stride
    if tensor.numel() == 0 or not interleaved:
        return False
    if tensor.numel() > reach + 1:
        return True
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for size, stride in dimensions:
        offsets = offsets.unsqueeze(-1) + stride * torch.arange(size, device="cpu")
    return bool(offsets.unique().numel() < tensor.numel())
