"""Amounts that people write with a unit, such as 24GB or 8B."""

import math
import numbers
import re
from collections.abc import Mapping

_PREFIXES = ("k", "m", "g", "t")
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate(_PREFIXES, 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def bytes_in(given: object, name: str) -> float:
    """None is no limit.

    >>> bytes_in("1.5 GB", "gpu_bytes"), bytes_in("2KiB", "gpu_bytes"), bytes_in(None, "gpu_bytes")
    (1500000000.0, 2048.0, inf)
    """
    if given is None or (isinstance(given, str) and given.strip().lower() == "none"):
        return math.inf
    size = _amount(given, _BYTES) if isinstance(given, str) else given
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not float(size) >= 0:
        raise ValueError(f"Invalid {name}: {given!r}; expected a size such as 0, 4e9 or '4GiB'")
    return float(size)


def count_in(text: str) -> int | None:
    """
    >>> count_in("8B"), count_in("350m"), count_in("gpt2")
    (8000000000, 350000000, None)
    """
    count = _amount(text, _COUNTS)
    return None if count is None else round(count)


def _amount(text: str, units: Mapping[str, int]) -> float | None:
    match = re.fullmatch(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e\+?\d+)?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        return None
    return float(match[1].replace("_", "")) * units[match[2]]
