"""Giving each module the twins of its weights while it computes, in forward and in backward."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Module

from .._runtime import cuda_graphs, links, torch_internals
from .._runtime.entry import never_compiled
from . import blocks, saved, weight
from .copies import Copies, Order
from .survey import Block, Survey
from .twins import Twin, Twins
from .weight import Weight


class _Call(NamedTuple):
    block: Block
    inputs: set[int]  # their ids
    thread: int
    undo: contextlib.ExitStack


class Streamer:
    """A pass is the outermost call of one of the model's modules, or one backward pass."""

    def __init__(self, survey: Survey, gpu_bytes: float, sends_activations: bool) -> None:
        self.survey, self.gpu_bytes, self.sends_activations = survey, gpu_bytes, sends_activations
        self._link = links.Link(survey.device)
        self._copies, self._twins = Copies(self._link), Twins()
        self._activations = saved.Activations(self._link)
        #: The modules' calls that are running, from the outermost.
        self.calls: list[_Call] = []
        self._asked_for: dict[Weight, Block] = {}  # the block that each was last fetched for
        self._usual_bytes = 0
        # By the module that a forward pass began in, and whether it is of the backward pass.
        self._orders: dict[tuple[Module, bool], list[Module]] = {}
        self._outermost = survey.model
        self._order: Order | None = None  # while a pass is open
        self._is_backward = False

    def is_computing(self) -> bool:
        """In backward only a recomputation counts, so that hooks find the parameters themselves."""
        if torch_internals.is_in_backward():
            return torch.is_grad_enabled()
        return bool(self.calls) and self.calls[-1].thread == threading.get_ident()

    def begins_a_pass(self) -> bool:
        """Whether a module's call would."""
        if torch_internals.is_in_backward():
            return False
        if self.calls and not self.is_computing():
            raise RuntimeError("a model with weights on the host runs on one thread at a time")
        return not self.calls

    def begin_forward(self, module: Module) -> None:
        """The survey must be fresh."""
        cuda_graphs.refuse("a model whose weights are on the host")
        survey = self.survey
        self._copies.let_stay(self._weights_of(blocks.first_within(self.gpu_bytes, survey.sizes)))
        self._end_pass()  # which a backward pass that fails leaves open
        self._usual_bytes = blocks.usual_bytes(survey.sizes, survey.whole)
        self._activations, self._outermost = saved.Activations(self._link), module
        guess = list(survey.sizes) if module is survey.model else []
        self._order, self._is_backward = Order(self._orders.get((module, False), guess)), False
        if torch_internals.is_under_ddp():
            for each in self._weights_of(survey.blocks):
                each.is_watched = True

    def enter(self, block: Block, inputs: Sequence[object]) -> None:
        """Whether or not this raises, `leave` must follow."""
        call = _Call(block, set(map(id, inputs)), threading.get_ident(), contextlib.ExitStack())
        self.calls.append(call)
        if torch_internals.may_hook_saved_tensors():
            call.undo.enter_context(saved_tensors_hooks(self._save, _restore))
        if block.is_whole:
            self._activations.send()
        if block.weights:
            self._ask_for(block)
        for module in block.members:
            call.undo.enter_context(self._with_twins(module))

    def leave(self, depth: int) -> None:
        """Ends calls until that many are left."""
        while len(self.calls) > depth:
            self.calls.pop().undo.close()
        if self.calls:
            return
        self._twins.forget()
        if self._order and not self._is_backward:
            last = self._order.seen[-1:] if torch.is_grad_enabled() else []
            self._end_pass(keeping=self._weights_of(last))

    def lend(self, block: Block, param: Tensor | None) -> Tensor | None:
        """For code that reads a module's weight without calling that module."""
        if param is None:
            return None
        self._ask_for(block)
        twin = self._twin_of(param, is_lent=True)
        if not self.calls:
            self._twins.forget()
        return twin

    def _twin_of(self, param: Tensor, is_lent: bool = False) -> Tensor:
        if (found := weight.of(param)) is None:
            return param.to(self.survey.device)
        return self._twins.of(found, self._copies.values_of(found), is_lent)

    @contextlib.contextmanager
    def _with_twins(self, module: Module) -> Iterator[None]:
        """The twins are in a plain dict, which torch.compile can read."""
        own = torch_internals.own_parameters(module)
        given = {k: v if v is None else self._twin_of(v) for k, v in dict.items(own)}
        torch_internals.set_own_parameters(module, lent := dict(given))
        try:
            yield
        finally:
            torch_internals.set_own_parameters(module, own)
            for name in given.keys() - lent.keys():
                del own[name]
            for name, value in lent.items():
                if name not in given or value is not given[name]:
                    own[name] = value.stands_for if isinstance(value, Twin) else value

    def _ask_for(self, block: Block) -> None:
        order = self._order or self._begin_backward()
        if order.seen and order.seen[-1] is block.module:
            return
        order.note(block.module)
        ahead = blocks.ahead(order.coming(), self.survey.sizes, self._usual_bytes)
        self._asked_for.update(dict.fromkeys(block.weights, block))
        self._copies.provide(block.weights, [self._weights_of([each]) for each in ahead])

    def _weights_of(self, modules: Iterable[Module]) -> list[Weight]:
        """A module that an earlier pass has seen may have left the model since."""
        known = self.survey.blocks
        return [each for module in modules if module in known for each in known[module].weights]

    def _begin_backward(self) -> Order:
        guess = self._orders.get((self._outermost, False), [])[::-1]
        self._order = Order(self._orders.get((self._outermost, True), guess))
        self._is_backward = True
        if torch_internals.is_in_backward():
            torch_internals.after_this_backward(self._end_pass)
        return self._order

    @never_compiled
    def _end_pass(self, keeping: Sequence[Weight] = ()) -> None:
        order, self._order = self._order, None
        if order:
            self._orders[self._outermost, self._is_backward] = order.seen
            for place, module in reversed(list(enumerate(() if self._is_backward else order.seen))):
                for each in self._weights_of([module]):
                    each.place = place
        self._asked_for.clear()
        self._copies.end_pass(keeping)

    @never_compiled
    def _save(self, tensor: Tensor) -> saved.Saved:
        copy = self._copies.behind(tensor) if saved.is_plain(tensor) else None
        if copy and tensor.dtype == copy.values.dtype and copy.weight in self._asked_for:
            provide = functools.partial(self._bring_back, self._asked_for[copy.weight], copy.weight)
            return saved.SavedWeight(tensor, copy.weight, provide)
        # A checkpoint saves a block's inputs, either before it calls the block or inside the block.
        around = [call for call in self.calls if call.block.is_whole]
        may_leave = not around or id(tensor) in around[0].inputs
        if may_leave and self.sends_activations and not self._is_backward:
            return self._activations.save(tensor)
        return saved.Activation(tensor)

    def _bring_back(self, block: Block, wanted: Weight) -> Tensor:
        self._ask_for(block)
        return self._copies.values_of(wanted)


@never_compiled
def _restore(packed: Any) -> Any:
    return packed.restore()
