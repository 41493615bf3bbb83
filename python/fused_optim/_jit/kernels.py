"""A traced rule's kernels: from memory, else from disk, else from a compiler."""

import ctypes
import functools
import hashlib
import json
import logging
import os
import time

from .. import _C
from .._runtime import admission, cuda_graphs
from .._runtime.threads import ForkSafeLock
from . import cache, compilers
from .compilers import Compiler, HostCompiler
from .source import Source

_log = logging.getLogger("fused_optim")
_lock = ForkSafeLock()
# By source, variant and device: a GPU's ordinal, or an instruction set.
_loaded: dict[tuple[Source, int, int | str], _C.Compiled] = {}


def load(name: str, source: Source, gpu: int, variant: int, statistics: bool) -> _C.Compiled:
    """`gpu` is -1 for the CPU. `name` is for messages."""
    source = source._replace(takes_statistics=statistics)
    key = (source, variant, gpu if gpu >= 0 else _C.active_isa())
    if key not in _loaded:
        cuda_graphs.refuse(f"the first step of {name}, which loads its kernels")
        if gpu >= 0:
            admission.admit(gpu, "compiled_rules")
        with _lock:
            if key not in _loaded:
                _loaded[key] = _load(name, source, gpu, variant)
    return _loaded[key]


def _load(name: str, source: Source, gpu: int, variant: int) -> _C.Compiled:
    if gpu >= 0:
        image = image_of(name, source, variant, compilers.for_gpu(gpu))
        return _C.load_for_gpu(gpu, image, len(source.exported))
    # From memory: these are the very bytes that were checked, and no noexec mount is in the way.
    image = image_of(name, source, variant, HostCompiler())
    with open(_file_in_memory(), "wb") as file:
        file.write(image)
        file.flush()
        return _C.load_for_cpu(_path_of(file.fileno(), image), len(source.exported))


def _file_in_memory() -> int:
    """Its descriptor. conda's Python is built without os.memfd_create."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"fused-optim", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _path_of(descriptor: int, image: bytes) -> str:
    """The loader hands back the library that it once loaded by the same path, and descriptors are
    used again. So the path spells the image's hash, in parts that lead nowhere: "/" and "./".
    """
    bits = int.from_bytes(hashlib.sha256(image).digest()[:16], "little")
    detour = "".join("./" if bits >> at & 1 else "/" for at in range(128))
    return f"/proc/self/fd/{detour}{descriptor}"


def image_of(name: str, source: Source, variant: int, compiler: Compiler) -> bytes:
    text = source.for_variant(variant, compiler.entry_points)
    stem = _digest(text, _headers_digest(), compiler.options, compiler.target)
    try:
        if os.environ.get("FUSED_OPTIM_DISABLE_JIT", "") not in ("", "0"):
            raise RuntimeError("FUSED_OPTIM_DISABLE_JIT is set")
        entry = f"{stem}-{_digest(compiler.version())}"
    except RuntimeError as error:
        if image := cache.read(f"{stem}-*"):  # whichever compiler made it
            return image
        raise RuntimeError(
            f"{name} has no kernel for {compiler.target} in {cache.directory()}, and needs "
            f"{compiler.needs} to build one, but {error}"
        ) from None

    if not (image := cache.read(entry)):
        start = time.perf_counter()
        image = compiler.compile(text)
        _log.info(
            "Compiled %s for %s in %.1f s", name, compiler.target, time.perf_counter() - start
        )
        cache.write(entry, image)
    return image


@functools.cache
def _headers_digest() -> str:
    return _digest(_C.headers())


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
