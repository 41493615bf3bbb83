"""Finding a parameter in `param_groups` without searching them each time."""

from torch import Tensor

from .groups import Group


class ParamIndex:
    """Remembers where parameters stood. Anyone may edit the groups, so each hit is checked."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[int, int]] = {}
        self._groups_id = 0  # a reference to that list would keep replaced parameters alive
        self._indexed = 0  # how many of those groups

    def group_of(self, param: Tensor, groups: list[Group]) -> Group | None:
        """A miss takes time in proportion to all the parameters."""
        if self._find(param, groups) is None:
            self._indexed = 0
            self._catch_up(groups)
        return self._find(param, groups)

    def has_any(self, params: list[Tensor], groups: list[Group]) -> bool:
        """It misses a parameter put into an old group's list by hand, which a step refuses."""
        self._catch_up(groups)
        known = (param for param in params if id(param) in self._places)
        return any(self.group_of(param, groups) is not None for param in known)

    def _find(self, param: Tensor, groups: list[Group]) -> Group | None:
        try:
            group_index, index = self._places[id(param)]
            return groups[group_index] if groups[group_index]["params"][index] is param else None
        except LookupError:
            return None

    def _catch_up(self, groups: list[Group]) -> None:
        if id(groups) != self._groups_id or not 0 < self._indexed <= len(groups):
            self._places, self._groups_id, self._indexed = {}, id(groups), 0
        for group_index in range(self._indexed, len(groups)):
            for index, param in enumerate(groups[group_index]["params"]):
                self._places[id(param)] = (group_index, index)
        self._indexed = len(groups)
