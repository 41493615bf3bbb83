"""Whether a forked child can use GNU OpenMP.

The runtime gives each thread a pool of workers at its first region. A child inherits the forking
thread's pool but not the workers, and its next region would wait for them for ever.
"""

import ctypes
import os
import struct

_RTLD_DI_LINKMAP, _RTLD_DI_TLS_MODID, _PT_TLS, _OMP_PAUSE_SOFT = 2, 9, 7, 1


def this_thread_has_a_pool() -> bool:
    """True also if there is no telling.

    No function of OpenMP answers this. But a region of one thread never waits, and changes the
    runtime's thread-local memory only if it has to make the pool. So no layout is assumed.
    """
    try:
        runtime = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        memory = _thread_local_memory(runtime)
    except OSError:
        return True
    before = ctypes.string_at(*memory)
    runtime.GOMP_parallel_start(None, None, 1)
    runtime.GOMP_parallel_end()
    if ctypes.string_at(*memory) == before:
        return True
    runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)  # frees the new pool, which has no workers
    return False


def _thread_local_memory(library: ctypes.CDLL) -> tuple[int, int]:
    """The address and the size of a library's variables for this thread."""
    loader, handle = ctypes.CDLL(None), ctypes.c_void_p(library._handle)
    link_map, module_and_offset = ctypes.POINTER(ctypes.c_char_p)(), (ctypes.c_size_t * 2)()
    loader.dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    loader.dlinfo(handle, _RTLD_DI_TLS_MODID, module_and_offset)
    with open(link_map[1], "rb") as elf:  # the second field is the library's path
        table, segments = struct.unpack("32xQ16xH", elf.read(58))
        elf.seek(table)
        sizes = dict(struct.iter_unpack("I36xQ8x", elf.read(56 * segments)))
    if _PT_TLS not in sizes:
        raise OSError("the library has no thread-local variables")
    address_of = loader["__tls_get_addr"]
    address_of.restype = ctypes.c_void_p
    return address_of(module_and_offset), sizes[_PT_TLS]
