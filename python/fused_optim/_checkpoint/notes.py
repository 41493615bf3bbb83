"""What a saved group says about itself in a place that torch.distributed.checkpoint always reads.

That loader reads only the keys which the loading optimizer has, and fails on any that the folder
lacks. So a key of our own would either be dropped in silence, or shut out torch's folders. The
notes therefore stand in the value of `foreach`, which torch's groups have and our kernels ignore.
They are one string, because torch takes tuples and dicts apart and matches their items one by one.
"""

import json
from typing import Any, NamedTuple

from torch import Tensor

from .._options.groups import Group

KEY = "foreach"
_VERSION = "fused_optim_v1"


class Notes(NamedTuple):
    # A copy of the options that not every group has.
    options: dict[str, Any]
    has_averages: bool = False
    # Why the last step or load reached only some parameters; None if it reached all.
    unfinished: str | None = None
    # In the first group, the counts of skipped steps and the history of norms.
    skips: dict[str, Any] | None = None


def write(group: Group, notes: Notes) -> None:
    """A group with nothing to note keeps its plain value."""
    if any(notes):
        fields = {KEY: group.get(KEY), **notes._asdict()}
        group[KEY] = f"{_VERSION} {json.dumps(fields, default=Tensor.tolist)}"


def take(group: Group) -> Notes:
    """Gives the key its plain value again, and the group any options that a loader has dropped."""
    if not (isinstance(value := group.get(KEY), str) and value.startswith("fused_optim")):
        return Notes({})
    version, _, text = value.partition(" ")
    if version != _VERSION:
        raise ValueError(f"this release does not know format {version}: upgrade fused-optim")
    fields = json.loads(text)
    group[KEY], notes = fields.pop(KEY), Notes(**fields)
    group.update(notes.options | group)
    return notes
