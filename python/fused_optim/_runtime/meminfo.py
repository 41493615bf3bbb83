"""How much host memory this process has, and how much more it may take."""

import math
from pathlib import Path

from . import cgroups

_SYSTEM = Path("/proc/meminfo")


def free_bytes() -> int:
    return _free_memory_and_swap()[0]


def free_swap_bytes() -> int:
    """The swap that may be used in addition to `free_bytes()`."""
    return _free_memory_and_swap()[1]


def resident_bytes() -> int:
    return 1024 * _sum_of(Path("/proc/self/status"), "VmRSS:")


def _free_memory_and_swap() -> tuple[int, int]:
    """The least that the host and each of this process's control groups leave."""
    memory: float = 1024 * _sum_of(_SYSTEM, "MemAvailable:")
    swap: float = 1024 * _sum_of(_SYSTEM, "SwapFree:")
    together = math.inf  # version 1 limits the sum of memory and swap, and version 2 each of them
    for group in cgroups.folders("memory"):
        # A group's usage includes caches, which the kernel reclaims before it kills anything.
        stat = group / "memory.stat"
        cache = _sum_of(stat, "total_active_file", "total_inactive_file")  # version 1
        cache = cache or _sum_of(stat, "active_file", "inactive_file", "slab_reclaimable")
        left = min(_left(group, "max", "current"), _left(group, "limit_in_bytes", "usage_in_bytes"))
        with_swap = _left(group, "memsw.limit_in_bytes", "memsw.usage_in_bytes")
        if cgroups.numbers(group / "memory.swappiness") == [0]:  # it never swaps at its limit
            with_swap = min(with_swap, left)
        memory, together = min(memory, left + cache), min(together, with_swap + cache)
        swap = min(swap, _left(group, "swap.max", "swap.current"))
    memory = max(min(memory, together), 0)
    return int(memory), int(max(min(swap, together - memory), 0))


def _left(group: Path, limit: str, usage: str) -> float:
    allowed = min(cgroups.numbers(group / f"memory.{limit}"), default=math.inf)
    return allowed - sum(cgroups.numbers(group / f"memory.{usage}"))


def _sum_of(file: Path, *fields: str) -> int:
    """A field that the kernel lacks, as a sandbox's may, counts as 0."""
    words = cgroups.read(file).split()
    return sum(int(words[words.index(field) + 1]) for field in fields if field in words)
