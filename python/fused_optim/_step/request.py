"""What one call asks of a step, beyond the optimizer's own options."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from .._state.random_ids import RandomIds


class Scaling(NamedTuple):
    """What a GradScaler asks of a step."""

    loss_scale: Tensor | float = 1.0
    overflow: Tensor | float | None = None  # None: nobody has looked
    find_overflow: bool = False


class Selection(NamedTuple):
    """Some of an optimizer's parameters."""

    places: dict[int, list[int]]  # by the index of their group
    random_ids: RandomIds  # shared with the other selections of the same step


class Unclipped(NamedTuple):
    """The gradients as they were before a trainer clipped them."""

    params: list[Tensor]
    norms: Tensor  # of this rank's parts
    total: Tensor
    loss_scale: Tensor | None  # None: that of the step


class StepRequest(NamedTuple):
    scaling: Scaling = Scaling()
    # A second scale that the gradients are divided by, such as a peer's step() is given.
    divisor: Tensor | float | None = None
    selection: Selection | None = None  # None: all the parameters
    # By id(parameter), what stands in for each one's .grad.
    gradients: Mapping[int, Tensor | None] | None = None
    # False if the caller has applied max_grad_norm already.
    clips: bool = True
    # The norm to which a trainer has left it to this step to clip. inf only measures the norm.
    trainers_limit: float | None = None
    unclipped: Unclipped | None = None

    @property
    def loss_scale(self) -> Tensor | float:
        scale = self.scaling.loss_scale
        return scale if self.divisor is None else scale * self.divisor

    @property
    def scale_of_unclipped(self) -> Tensor | float:
        """The loss scale that the gradients had before any clipping."""
        given = self.unclipped.loss_scale if self.unclipped else None
        return self.loss_scale if given is None else given

    def gradient_of(self, param: Tensor) -> Tensor | None:
        return param.grad if self.gradients is None else self.gradients[id(param)]
