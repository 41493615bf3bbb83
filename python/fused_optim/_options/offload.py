"""The `offload` keyword."""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

StateDir = str | os.PathLike[str] | None

# The keywords of CPUAdam and HybridAdam, and the field of Offload that each stands for.
PRESET_KEYS = {
    "offload_compute": "compute",
    "state_dir": "state_dir",
    "gpu_state_bytes": "gpu_state_bytes",
}
# Every spelling of where state lives. A group may repeat the optimizer's choice, but make no other.
KEYS = ("offload", *PRESET_KEYS)


@dataclasses.dataclass(frozen=True)
class Offload:
    """Keeps an optimizer's state and master weights in host memory.

    >>> Offload(compute="GPU") == Offload(compute="gpu")
    True

    Args:
        gradients: whether each gradient also leaves the GPU, as soon as backward has made it.
        compute: who updates the host state of CUDA parameters. "cpu" brings the gradients and the
            weights to the state. "gpu" pins the state and brings it to them. "auto" chooses by the
            state's bytes, this rank's cores, and the speeds of the link and of host memory.
        state_dir: a directory in which to keep host state, as memory-mapped files.
        gpu_state_bytes: how much state each GPU may keep, given out in the parameters' order.
            None is no limit, and "auto" is as much as fits beside the peak seen so far.
    """

    gradients: bool = False
    compute: str = "auto"
    state_dir: StateDir = None
    gpu_state_bytes: float | Literal["auto"] | None = 0

    def __post_init__(self) -> None:
        compute, directory = self.compute, self.state_dir
        if self.gradients not in (False, True):
            raise TypeError(f"offload's gradients must be True or False, not {self.gradients!r}")
        if not (isinstance(compute, str) and compute.lower() in ("auto", "cpu", "gpu")):
            raise ValueError(f"Invalid offload_compute: {compute!r}; compute is auto, cpu or gpu")
        if not isinstance(directory, str | os.PathLike | None):
            raise TypeError(f"state_dir must be a path or None, not {directory!r}")
        vars(self).update(
            gradients=bool(self.gradients),
            compute=compute.lower(),
            state_dir=None if directory is None else str(Path(directory).expanduser().absolute()),
            gpu_state_bytes=_budget(self.gpu_state_bytes),
        )


def _budget(given: Any) -> int | str | None:
    if isinstance(given, str) and given.strip().lower() == "auto":
        return "auto"
    if isinstance(given, bool) or not isinstance(given, numbers.Real | None):
        raise TypeError(f"gpu_state_bytes must be a number or None, or 'auto', not {given!r}")
    if given is not None and not float(given) >= 0:
        raise ValueError(f"Invalid gpu_state_bytes: {given}; it must be at least 0")
    return None if given is None or given == math.inf else int(float(given))


OffloadOption = Offload | Mapping[str, Any] | str | None
_NAMED = {
    "none": None,
    "auto": Offload(gpu_state_bytes="auto"),
    "state": Offload(),
    "gradients": Offload(gradients=True),
}


def parse(value: Any) -> Offload | None:
    """False is None too, since YAML reads `off` as False."""
    if isinstance(value, Offload | None) or value is False:
        return value or None
    if isinstance(value, str) and value.strip().lower() in _NAMED:
        return _NAMED[value.strip().lower()]
    fields = [field.name for field in dataclasses.fields(Offload)]
    if isinstance(value, Mapping) and set(value) <= set(fields):
        return Offload(**value)
    error = ValueError if isinstance(value, str | Mapping) else TypeError
    raise error(
        f"Invalid offload: {value!r}; expected None, 'state', 'gradients', 'auto', an Offload, or "
        f"a mapping with some of its keys: {', '.join(fields)}"
    )


def check_group(own: Offload | None, group: Mapping[str, Any], keys: list[str], index: int) -> None:
    """`keys` are those of KEYS that the group has, as ZeroRedundancyOptimizer's groups do."""
    claimed = parse(group["offload"]) or own if "offload" in keys else own
    if fields := {PRESET_KEYS[key]: group[key] for key in keys if key != "offload"}:
        claimed = dataclasses.replace(claimed or Offload(), **fields)
    if claimed != own:
        raise ValueError(
            f"group {index} has {' and '.join(keys)}, but a group cannot choose where its state "
            "is: give `offload` to the optimizer's constructor"
        )
