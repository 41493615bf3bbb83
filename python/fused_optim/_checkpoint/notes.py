"""What a saved group says about itself in a place that torch.distributed.checkpoint always reads.

That loader reads only the keys which the loading optimizer has, and fails on any that the folder
lacks. So a key of our own would either be dropped in silence, or shut out torch's folders. The
notes therefore stand in the value of `foreach`, which torch's groups have and our kernels ignore.
"""

from typing import Any, NamedTuple

from .._options.groups import Group

KEY = "foreach"
_VERSION = "fused_optim_v1"


class Notes(NamedTuple):
    # A copy of each option that not every group has, as (key, value).
    options: tuple[tuple[str, Any], ...] = ()
    has_averages: bool = False
    # Why the last step or load reached only some parameters; None if it reached all.
    unfinished: str | None = None


def write(group: Group, notes: Notes) -> None:
    """A group with nothing to note keeps its plain value."""
    if any(notes):
        group[KEY] = (_VERSION, group.get(KEY), *notes)


def take(group: Group) -> Notes:
    """Gives the key its plain value again, and the group any options that a loader has dropped."""
    if not isinstance(value := group.get(KEY), tuple | list):
        return Notes()
    if value[0] != _VERSION:
        raise ValueError(f"this release does not know format {value[0]}: upgrade fused-optim")
    group[KEY], notes = value[1], Notes(*value[2:])
    for key, option in notes.options:
        group.setdefault(key, option)
    return notes
