"""Naming the hardware, for reports and compilers."""

import platform
import re
from pathlib import Path

import torch

from .. import _C
from .threads import thread_count


def architecture(gpu: int | torch.device) -> str:
    """Such as "sm_90" or "gfx942"."""
    properties = torch.cuda.get_device_properties(gpu)
    if torch.version.hip:  # features follow the name, as in gfx90a:sramecc+:xnack-
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({architecture(device)})"
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return f"{name} ({_C.active_isa()}, {thread_count()} threads)"
