"""Planning an op over lists of tensors, with its slow path."""

import contextlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .. import _C
from .._runtime import interrupts
from .._runtime.threads import thread_count
from .._runtime.torch_internals import awaited
from . import layouts, overlap, results

# Names the tensor at an index, for an error.
Describe = Callable[[int], str]


def as_list(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def for_norm(tensors: list[Tensor], order: float, describe: Describe) -> _C.ListOp:
    """An op that reads the tensors, or copies of those that the kernels cannot read."""

    def resolve(index: int) -> tuple[Tensor, Tensor]:
        tensor = awaited(tensors[index])
        if getattr(tensor, "is_sparse", False):
            wide = torch.promote_types(tensor.dtype, torch.float32)
            layouts.check_floating(tensor, describe(index))
            summed = tensor.detach().to(wide).coalesce()
            tensor = summed.values() if order >= 0 else summed.to_dense()  # where zeros count
        layouts.check_readable(tensor, describe(index))
        layouts.check_floating(tensor, describe(index))
        if tensor.is_complex() and order != 2:
            tensor = tensor.detach().abs()
        dtype = layouts.readable_dtype(tensor)
        if dtype != tensor.dtype or not layouts.is_direct(tensor):
            tensor = layouts.copy_like(tensor, tensor, dtype)
        tensor = layouts.as_real(tensor)
        return tensor, tensor

    return _C.ListOp(tensors, tensors, resolve, thread_count())


class Rewrite:
    """Outputs made from inputs, checked on construction and written by one of the methods."""

    def __init__(
        self,
        inputs: list[Tensor],
        outputs: list[Tensor],
        describe_input: Describe,
        describe_output: Describe,
    ) -> None:
        stand_ins = layouts.StandIns()

        def resolve(index: int) -> tuple[Tensor, Tensor]:
            source, target = awaited(inputs[index]), awaited(outputs[index])
            layouts.check_readable(source, describe_input(index))
            layouts.check_floating(source, describe_input(index))
            layouts.check_writable(target, describe_output(index))
            if _kind(source) != _kind(target):
                raise ValueError(
                    f"{describe_output(index)} is {_kind(target)}, "
                    f"but {describe_input(index)} is {_kind(source)}"
                )
            dense = stand_ins.of(target)
            if source is target:
                source = dense
            source = layouts.conform(source, dense, layouts.readable_dtype(source))
            return layouts.as_real(source), layouts.as_real(dense)

        self._op = _C.ListOp(inputs, outputs, resolve, thread_count())
        self._stand_ins = stand_ins
        self._outputs = outputs
        self.devices = results.devices_of(self._op)
        #: The indices of two tensors that share memory, in which case nothing may be written.
        self.overlap = self._op.overlap(with_inputs=True)
        if self.overlap is None and stand_ins:  # the op has seen only their copies
            self.overlap = overlap.find_pair(outputs)

    def scale(self, factor: Tensor | float, flags: list[Tensor]) -> None:
        with interrupts.deferred() if self._stand_ins else contextlib.nullcontext():
            self._op.scale(factor, flags)
            self._finish()

    def add_noise(self, std: Tensor | float, seed: int) -> None:
        """Each device after the first has a seed of its own."""
        seeds = [(seed + at * 0x9E3779B97F4A7C15) % 2**64 for at in range(len(self.devices))]
        with interrupts.deferred():
            self._op.add_noise(std, seeds)
            self._finish()

    def _finish(self) -> None:
        self._stand_ins.write_back()
        _C.increment_versions(self._outputs)


def _kind(tensor: Tensor) -> str:
    numbers = "complex" if tensor.is_complex() else "real"
    return f"{numbers} of shape {tuple(tensor.shape)} on {tensor.device}"
