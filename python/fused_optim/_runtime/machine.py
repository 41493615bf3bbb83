"""Naming the hardware, for reports."""

import platform
import re
from pathlib import Path

import torch

from .. import _C
from .threads import thread_count


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return f"{name} ({_C.active_isa()}, {thread_count()} threads)"
