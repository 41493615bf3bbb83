"""What the classes of apex, DeepSpeed and ColossalAI do alike, and torch.optim's do not."""

from collections.abc import Callable
from typing import Any

from .._optimizers.base import FusedOptimizer, evaluate, update
from .._options.argument_docs import arguments_as_in
from .._step.request import StepRequest
from ._arguments import OF_STEPS

# No peer keeps masters unasked, or takes a GradScaler's scale in its kernel.
PLAIN = {"master_weights": False, "fuse_grad_scaler": False}


def refuse(**arguments: object) -> None:
    """Raises for arguments of step() that the peer itself has stopped taking."""
    if given := [name for name, value in arguments.items() if value is not None]:
        raise RuntimeError(f"step() does not support {', '.join(given)}: leave that out")


def divided_by(div_scale: float) -> StepRequest:
    """The peers turn the division off with a scale that is not positive."""
    return StepRequest(divisor=div_scale if div_scale > 0 else None)


class ZeroGrad(FusedOptimizer):
    """The constructor says what zero_grad() does."""

    set_grad_none: bool

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Discards the gradients.

        Args:
            set_to_none: whether to set them to None, or fill them with zeros. By default
                `set_grad_none` decides.
        """
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "set_grad_none": self.set_grad_none}


class OldArguments(FusedOptimizer):
    """step() names arguments that raise. If it named grad_scaler, torch's scaler would pass one."""

    @arguments_as_in(OF_STEPS)
    def step(  # type: ignore[override]
        self,
        closure: Callable[[], float] | None = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        **others: None,
    ) -> float | None:
        """Takes a step."""
        refuse(
            grads=grads, output_params=output_params, scale=scale, grad_norms=grad_norms, **others
        )
        loss = evaluate(closure)
        update(self)
        return loss
