"""A placement decides where each parameter's state lives."""

from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor

from .. import _C
from .._options.groups import Group
from .._options.offload import Offload
from .._options.tables import Tables
from .location import Location
from .staging import Staging

# Puts the state of those parameters where `locate` now wants it.
Move = Callable[[list[Tensor], Tables], None]


class Placement(Protocol):
    """The defaults here keep all state beside its parameters."""

    #: What the user asked for.
    offload: Offload | None = None
    #: What offloaded chunks pass through.
    staging: Staging | None = None
    #: For the planner, which sends state that it finds anywhere else down the slow path.
    locations: _C.StateLocations | None = None
    #: Whether some of a GPU's state may be on that GPU, and some on the host.
    is_split: bool = False
    #: Whether `settle` has something to decide at the next step.
    is_unsettled: bool = False
    #: Whether parameters on a device without kernels are copied to the host for each step.
    takes_any_device: bool = False

    def locate(self, param: Tensor, group: Group, tables: Tables) -> Location:
        return Location.beside(param)

    def record(self, param: Tensor, location: Location, built: Mapping[str, Tensor]) -> None:
        """Lets the next step take this state as it is."""
        return

    def settle(self, tables: Tables, move: Move) -> None:
        """May change its mind about where state lives, after a backward pass."""
        return

    def check_process(self) -> None:
        """Raises if this process must not write the state."""
        return

    def check_directory(self) -> None:
        """Raises if new state could not be made."""
        return

    def expect_more(self) -> None:
        """Takes note that the optimizer has been given more parameters."""
        return


class Resident(Placement):
    pass
