"""Finding a model's weights and their blocks. Adapters and new heads may come at any time."""

import dataclasses
import operator
from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._runtime import host_memory, links, meminfo, torch_internals
from .._tensors import guards, layouts, overlap, shards
from . import weight
from .blocks import outer_modules, usual_bytes
from .weight import Weight


@dataclasses.dataclass(eq=False)
class Block:
    """The weights that a module's forward needs."""

    module: Module
    # Whether it has those of all the modules inside it too, and not only its own.
    is_whole: bool
    members: list[Module] = dataclasses.field(default_factory=list)
    weights: list[Weight] = dataclasses.field(default_factory=list)


class Survey:
    def __init__(self, model: Module, whole: Collection[Module], device: torch.device) -> None:
        self.model, self.whole, self.device = model, whole, device
        #: For each module that has weights in it, and is not inside a whole block.
        self.blocks: dict[Module, Block] = {}
        #: The bytes of those blocks that have any weights.
        self.sizes: dict[Module, int] = {}
        self._arena, self._link = host_memory.Arena(gpu=device.index), links.Link(device)
        self._modules: list[Module] = []
        self._buffers: list[Tensor] = []
        self._parts: list[object] = []

    def is_fresh(self) -> bool:
        """Whether the model has what it had at `note_parts`, with each tensor in its place."""
        parts = self._find_parts()
        return (
            0 < len(parts) == len(self._parts)
            and all(map(operator.is_, parts, self._parts))
            and all(each.is_home() for block in self.blocks.values() for each in block.weights)
            and all(each.device == self.device for each in self._buffers)
            and not torch_internals.is_being_transformed()
        )

    def note_parts(self) -> None:
        self._modules, self._buffers = list(self.model.modules()), list(self.model.buffers())
        self._parts = self._find_parts()

    def _find_parts(self) -> list[object]:
        return [part for module in self._modules for part in torch_internals.own_parts(module)]

    def refresh(self) -> None:
        """Moves new weights to the host and new buffers to the device, or raises and moves none."""
        self._check()
        known, self.blocks = self.blocks, {}
        for module in outer_modules(self.model, self.whole):
            is_whole = module in self.whole
            block = self.blocks[module] = known.get(module) or Block(module, is_whole)
            members = module.modules() if is_whole else [module]
            block.members = [each for each in members if torch_internals.own_parameters(each)]
            params = module.parameters(recurse=is_whole)
            weights = [self._weight_of(param) for param in params if isinstance(param, Parameter)]
            block.weights = list(dict.fromkeys(weights))
        self.sizes = {
            module: sum(each.param.nbytes for each in block.weights)
            for module, block in self.blocks.items()
            if block.weights
        }
        # Backward sends the gradients of a block together, before it starts on the next block.
        self._link.burst_bytes = usual_bytes(self.sizes, self.whole)
        torch_internals.move_buffers(self.model, self.device)

    def _weight_of(self, param: Parameter) -> Weight:
        found = weight.of(param) or Weight(param, self._arena, self._link)
        # The first move breaks aliases, as `to` does. The user asks for no later move, so an alias
        # that exists by then must go on following its weight.
        found.come_home(keeps_aliases=bool(self._parts))
        return found

    def _check(self) -> None:
        if any(map(torch_internals.is_managed_by_fsdp, self.model.modules())):
            raise RuntimeError(_SHARDED)
        if torch_internals.is_being_transformed() and any(
            isinstance(each, Parameter) for each in self.model.parameters()
        ):
            raise RuntimeError(
                "torch.func, torch.export and torch.jit cannot follow weights that are on the "
                "host. Load the state dict into a model without offload_weights, and use that"
            )
        new: dict[str, Parameter] = {}
        for name, param in self.model.named_parameters():
            if shards.is_sharded(param):
                raise RuntimeError(_SHARDED)
            if (known := weight.of(param)) and known.device != self.device:
                raise ValueError(f"{name} is shared with a model that computes on {known.device}")
            # torch.func.functional_call puts plain tensors in the place of parameters.
            if not known and type(param) is not Tensor:
                _check_kind(name, new.setdefault(name, guards.lift(param)))
        if new:
            _check_apart(new)
            _check_room(list(new.values()))


_SHARDED = (
    "offload_weights cannot be used with FSDP or tensor parallelism, which manage the weights "
    "themselves. Leave out one of them. A sharded model can use the optimizer's `offload`"
)


def _check_kind(name: str, param: Tensor) -> None:
    if torch.nn.parameter.is_lazy(param):
        raise ValueError(f"{name} has no shape yet. Run the model once before offload_weights")
    if type(param) is not Parameter:
        raise TypeError(
            f"offload_weights cannot move {name}, which is a {type(param).__name__}. Load the "
            "model without quantisation or float8 training, and with plain parameters"
        )
    if param.is_meta:
        raise ValueError(f"{name} is on the meta device. Load the weights before offload_weights")
    layouts.check_readable(param, name, anywhere=True)


def _check_apart(params: dict[str, Parameter]) -> None:
    if pair := overlap.find_pair(list(params.values())):
        first, second = (list(params)[at] for at in pair)
        raise ValueError(
            f"{first} and {second} share memory, which they would not do on the host. Tie them by "
            "giving both modules the same Parameter, which load_state_dict(assign=True) undoes"
        )


def _check_room(params: list[Parameter]) -> None:
    """A weight in torch's own host memory gives that back as it moves. One in a file does not."""
    need = sum(p.nbytes for p in params if not (p.is_cpu and p.untyped_storage().resizable()))
    if need > (room := meminfo.free_bytes()):
        raise MemoryError(
            f"offload_weights needs {need / 1e9:.3g} GB of host memory for the weights, but there "
            f"is room for only {room / 1e9:.3g} GB"
        )
