"""The placement of `offload="auto"`, which moves state when a GPU's budget changes."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from .. import _C
from .._options.groups import Group, may_get_gradient
from .._options.offload import Offload
from .._options.rule_spec import RuleSpec
from .._options.tables import Tables
from .._state import gpu_room
from .._state.location import Location
from .._state.placement import Move
from .._tensors import shards
from .budget import Budget
from .placement import Offloaded


class Automatic(Offloaded):
    """Until some state leaves a GPU, a step is that of an optimizer without offload."""

    def __init__(self, offload: Offload, spec: RuleSpec, num_threads: int | None) -> None:
        super().__init__(offload, spec, num_threads)
        self._budgets: dict[torch.device, Budget] = {}
        self.is_unsettled, self.is_split = True, False
        if not (offload.gradients or offload.state_dir):
            self.locations = None

    def expect_more(self) -> None:
        super().expect_more()
        self.is_unsettled = True

    def check_room(self, tables: Tables) -> None:
        """A budget sends the host no more state than the host can hold."""
        if self.offload.gradients:
            super().check_room(tables)

    def locate(self, param: Tensor, group: Group, tables: Tables) -> Location:
        location = super().locate(param, group, tables)
        if location.route != _C.Route.RESIDENT:
            self.locations, self.is_split = self._locations, True
        return location

    def settle(self, tables: Tables, move: Move) -> None:
        held = self._held(tables)
        for device, total in self._totals(tables).items():
            budget = self._budget_of(device, tables)
            budget.total = total
            budget.measure(held[device])
        self.is_unsettled = False
        self._follow_budgets(tables, move)

    def announce(self, tables: Tables, move: Move, tell: Callable[[Budget, int], None]) -> None:
        """`tell` gives each GPU's budget news of what is coming, and the state that is held."""
        for device in self._totals(tables) if self.is_unsettled and not self._budgets else ():
            self._budget_of(device, tables)
        held = self._held(tables) if self.is_unsettled else self._granted
        for device, budget in self._budgets.items():
            tell(budget, held[device])
            self.is_unsettled |= not budget.is_measured
        if any(budget.bytes < held[device] for device, budget in self._budgets.items()):
            self._follow_budgets(tables, move)

    def _follow_budgets(self, tables: Tables, move: Move) -> None:
        before, self._grants = self._held(tables), {}
        self._decide_all(tables)
        params = [param for param in tables.params() if tables.state.get(param)]
        leaving = [param for param in params if self._grants.get(id(param), (None, 1))[1] == 0]
        if self.is_split or any(each.bytes < each.total for each in self._budgets.values()):
            move(leaving, tables)  # first, to make room for any that return
            # State that was cut from the cached blocks of activations would keep those from use.
            torch.cuda.empty_cache()
            move([p for p in params if self._grants.get(id(p), (None, 0))[1] > 0], tables)
        for device in (before - self._held(tables)).keys() & self._budgets.keys():
            gpu_room.forget_peak(device)  # that peak had state in it which has now left

    def _held(self, tables: Tables) -> Counter[torch.device]:
        held: Counter[torch.device] = Counter()
        for param, entry in tables.state.items():
            if entry and (grant := self._grants.get(id(param))):
                held[grant[0]] += grant[1]
            elif isinstance(entry, dict):  # made before this placement was
                for array in map(shards.local_part, filter(torch.is_tensor, entry.values())):
                    held[array.device] += array.nbytes * gpu_room.can_measure(array.device)
        return held

    def _totals(self, tables: Tables) -> Counter[torch.device]:
        totals: Counter[torch.device] = Counter()
        for group in tables.groups:
            for param in group["params"]:
                device = shards.local_part(param).device
                if gpu_room.can_measure(device) and (
                    may_get_gradient(param) or param in tables.state
                ):
                    totals[device] += self._bytes_on_gpu(tables, param, group)
        return totals

    def _budget_of(self, device: torch.device, tables: Tables) -> Budget:
        if device not in self._budgets:
            total, self.is_unsettled = self._totals(tables)[device], True
            self._budgets[device] = Budget(device, total, self._directory is None)
        return self._budgets[device]

    def _gpu_bytes(self, device: torch.device, tables: Tables) -> float:
        if not gpu_room.can_measure(device):
            return float("inf")
        return self._budget_of(device, tables).bytes

    def _bytes_on_gpu(self, tables: Tables, param: Tensor, group: Group) -> int:
        """An offloaded gradient returns to the GPU for the step if its state is there."""
        gradient = shards.local_part(param).nbytes * self.offload.gradients
        return int(super()._bytes_on_gpu(tables, param, group) + gradient)

    def _route_for(self, param: Tensor, group: Group, tables: Tables) -> _C.Route:
        """State that may soon return is not worth pinning."""
        if self.is_unsettled:
            return _C.Route.HOST_STATE_CPU_UPDATE
        return super()._route_for(param, group, tables)
