"""An axolotl plugin, which converts the configuration's `optimizer`. In the configuration:

plugins: [fused_optim.integrations.axolotl.FusedOptimPlugin]
"""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel
from transformers import TrainerCallback

from .._optimizers.base import core_of
from .._options.plain_values import plain
from .transformers import attach, optimizer_of

__all__ = ["FusedOptimArgs", "FusedOptimPlugin"]


class FusedOptimArgs(BaseModel):  # type: ignore[misc]
    """The key that the plugin adds to axolotl's configuration.

    Args:
        fused_optim: the keywords of `attach`, or only an optimizer's name.
    """

    fused_optim: dict[str, Any] | str | None = None


class FusedOptimPlugin(BasePlugin):  # type: ignore[misc]
    """Calls `attach` on axolotl's trainer."""

    def get_input_args(self) -> str:
        return f"{__name__}.FusedOptimArgs"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        given = plain(cfg.fused_optim or {})
        attach(trainer, **({"optimizer": given} if isinstance(given, str) else given))
        if cfg.relora:
            restarts = _BeforeRestarts(trainer, cfg.jagged_restart_steps)
            trainer.callback_handler.callbacks.insert(0, restarts)


class _BeforeRestarts(TrainerCallback):  # type: ignore[misc]
    """At a restart, ReLoRA prunes "exp_avg" and "exp_avg_sq", and skips a key that is missing."""

    def __init__(self, trainer: Any, period: int) -> None:
        self._trainer, self._period = trainer, period

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        core = core_of(optimizer_of(self._trainer))
        if others := set(core.spec.buffers) - {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}:
            raise ValueError(
                f"ReLoRA resets only Adam's moments, and would leave {core.name}'s {min(others)!r}"
            )

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        """Narrow state is decoded for it. The next step encodes what it has left."""
        if state.global_step % self._period == 0:
            optimizer = optimizer_of(self._trainer)
            for param, entry in optimizer.state.items():
                if "exp_avg" not in entry:
                    entry.update(optimizer.state_of(param))
