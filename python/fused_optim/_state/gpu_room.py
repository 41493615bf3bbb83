"""How much room a GPU has, and what would have fitted when it has none for the state."""

import contextlib
import traceback
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._options.groups import Group, may_get_gradient
from .._options.tables import Tables
from .._tensors import shards
from . import formats
from .smaller import COMMAND, SMALLER, as_typed
from .store import Staged, StateStore


@contextlib.contextmanager
def explaining(
    store: StateStore, tables: Tables, param: Tensor, staged: Iterable[Staged] = ()
) -> Iterator[None]:
    """A block that makes the parameter's state. `staged` is what the same call has made before."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)  # they hold this parameter's new arrays
        device = shards.local_part(param).device
        room = _bytes_held(tables, staged, device) + free_bytes(device)
        advice = _advice(store, tables, device, room)
        raise torch.OutOfMemoryError(f"{advice}\n{error}") from None


def can_measure(device: torch.device) -> bool:
    return device.type == "cuda"


def capacity(device: torch.device) -> int:
    """What torch's allocator could give out in all, within any cap that this process has set."""
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap)


def peak_and_now(device: torch.device) -> tuple[int, int]:
    """The bytes that torch's allocator has given out."""
    counts = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return counts["peak"], counts["current"]


def forget_peak(device: torch.device) -> None:
    torch.cuda.reset_peak_memory_stats(device)


def free_bytes(device: torch.device) -> int:
    return capacity(device) - peak_and_now(device)[1]


def _bytes_held(tables: Tables, staged: Iterable[Staged], device: torch.device) -> int:
    entries = [*map(tables.state.get, tables.params()), *(each.built for each in staged)]
    arrays = (shards.local_part(value) for each in entries if each for value in each.values())
    return sum(a.nbytes for a in arrays if isinstance(a, Tensor) and a.device == device)


def _advice(store: StateStore, tables: Tables, device: torch.device, room: int) -> str:
    def need(changes: Group) -> int:
        return sum(
            formats.format_for(param, precision, "a parameter").bytes_for(param)
            for group in tables.groups
            for precision in [store.precision_of(group | changes, tables)]
            for param in filter(may_get_gradient, group["params"])
            if shards.local_part(param).device == device
        )

    now, fitting = need({}), []
    for changes in SMALLER:
        with contextlib.suppress(ValueError):  # float16 cannot be rounded at random
            if (size := need(changes)) <= room and size < now:
                fitting.append(f"{as_typed(changes)} needs {formats.in_gigabytes(size)}")
    fitting.append("offload='state' keeps all of it in host memory")
    fitting.append("offload='gradients' the gradients too, and offload_weights(model) the weights")
    return (
        f"The optimizer's state needs {formats.in_gigabytes(now)} on {device}, and "
        f"{formats.in_gigabytes(room)} is free for the state and the next batch's activations. "
        f"What would fit: {'; '.join(fitting)}. {COMMAND}."
    )
