"""Host tensors in pinned memory or in memory-mapped files, which go when the tensors do."""

import ctypes
import dataclasses
import os
import tempfile
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _C
from . import torch_internals
from .weak import WeakValues

# Small tensors share blocks, since a process may have only some 65,000 mappings. Shared blocks
# double up to these sizes, and beyond them are a fixed share of all that the arena holds.
_SHARED_BYTES_PINNED, _SHARED_BYTES_IN_FILES = 4 << 20, 64 << 20
_SHARE_OF_ALL = 1 / 256
# A tensor over this share of a full-sized block gets its own, so that little of one is left unused.
_SHARE_OF_A_BLOCK = 1 / 16
_ALIGNMENT = 64
_NO_ACCESS = 0  # PROT_NONE

INHERITED = (
    "this offloaded state, gradient or weight is in files or pinned memory of the process that "
    "this one was forked from, which may be changing it. Take a copy.deepcopy of the optimizer or "
    "of a state_dict() before the fork and use that copy here, or make a new optimizer here"
)


class _Block(_C.HostBuffer):
    kind: str
    nbytes: int
    arena: "weakref.ref[Arena]"


# Both are by the address of each tensor that was cut from a block.
_blocks, _tensors = WeakValues[_Block](), WeakValues[Tensor]()
_has_warned = False


class _Inherited(Tensor):
    """What a forked child sees in the place of a tensor of its parent's."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError(INHERITED)


def _close_in_child() -> None:
    """A child shares the files with its parent, and has no pinned memory at all."""
    for tensor in _tensors.values():
        if kind_of(tensor) in ("file", "pinned"):
            torch_internals.refuse_writes(tensor)
            tensor.__class__ = _Inherited
    for block in set(_blocks.values()):
        if block.kind == "file":  # an alias that torch does not know of must not reach the file
            memory = (ctypes.c_char * block.nbytes).from_buffer(block)  # type: ignore[arg-type]
            ctypes.CDLL(None).mprotect(memory, ctypes.c_size_t(block.nbytes), _NO_ACCESS)
    _tensors.clear()


os.register_at_fork(after_in_child=_close_in_child)


def note_alias(tensor: Tensor) -> None:
    """For a tensor that has taken the place of one that an arena made, so that a fork closes it."""
    _tensors[tensor.data_ptr()] = tensor


def is_foreign(tensor: Tensor) -> bool:
    """Whether something that is no tensor may see its memory, as NumPy or another process can."""
    storage = tensor.untyped_storage()
    is_ours = storage.resizable() or _blocks.get(tensor.data_ptr()) is not None
    return storage.is_shared() or not is_ours


def kind_of(tensor: Tensor) -> str:
    """Where a tensor's memory is: "device", or on the host "pinned", "file" or "pageable"."""
    if not tensor.is_cpu:
        return "device"
    block = _blocks.get(tensor.data_ptr())
    return "pageable" if block is None else block.kind


@dataclasses.dataclass(eq=False)
class Arena:
    """Allocates in files under `directory` if there is one, and else pins through `gpu`, if any."""

    directory: Path | None = None
    gpu: int | None = None

    def __post_init__(self) -> None:
        self._shared: weakref.ref[_Block] | None = None
        self._shared_bytes = self._used = 0
        self._held_bytes = 0
        self.process = os.getpid()

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if size == 0:
            return torch.empty(0, dtype=dtype, device="cpu")
        usual = _SHARED_BYTES_PINNED if self.directory is None else _SHARED_BYTES_IN_FILES
        full = max(usual, int(self._held_bytes * _SHARE_OF_ALL))
        is_large = size >= full * _SHARE_OF_A_BLOCK
        block, offset = (self._block(size), 0) if is_large else self._share(size, full)
        tensor = torch.frombuffer(block, dtype=dtype, count=count, offset=offset)
        _blocks[tensor.data_ptr()], _tensors[tensor.data_ptr()] = block, tensor
        return tensor

    def holds(self, tensor: Tensor) -> bool:
        block = _blocks.get(tensor.data_ptr())
        return tensor.numel() == 0 or (block is not None and block.arena() is self)

    def _share(self, size: int, full: int) -> tuple[_Block, int]:
        block = self._shared() if self._shared else None
        if block is None or self._used + size > self._shared_bytes:
            capacity = max(size, min(2 * self._shared_bytes, full), 4096)
            block = self._block(capacity)
            self._shared, self._shared_bytes, self._used = weakref.ref(block), capacity, 0
        offset, self._used = self._used, self._used + -(-size // _ALIGNMENT) * _ALIGNMENT
        return block, offset

    def _block(self, size: int) -> _Block:
        block = _pinned(size, self.gpu) if self.directory is None else _mapped(size, self.directory)
        block.arena, block.nbytes = weakref.ref(self), size
        self._count(size)
        weakref.finalize(block, self._count, -size)
        return block

    def _count(self, size: int) -> None:
        self._held_bytes += size


def _pinned(size: int, gpu: int | None) -> _Block:
    global _has_warned
    block = _Block(size, -1)
    torch.frombuffer(block, dtype=torch.uint8).zero_()  # faults the pages in on all threads
    block.kind = "pageable"
    try:
        if gpu is not None:
            block.pin(gpu)
            block.kind = "pinned"
    except RuntimeError as error:
        if not _has_warned:
            _has_warned = True
            warnings.warn(f"{error}. Offload goes on in pageable memory, slower", stacklevel=1)
    return block


def _mapped(size: int, directory: Path) -> _Block:
    directory.mkdir(parents=True, exist_ok=True)
    # The file has no name, so not even a killed process leaves it behind.
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            # Writing to a page that the disk has no room for would kill the process.
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            reason = f"{error.strerror}: could not reserve {size} bytes of optimizer state"
            raise OSError(error.errno, reason, str(directory)) from None
        block = _Block(size, file.fileno())
    block.kind = "file"
    return block
