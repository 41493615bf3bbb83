"""An axolotl plugin. In the configuration:

plugins: [fused_optim.integrations.axolotl.FusedOptimPlugin]
fused_optim: {optimizer: FusedAdamW, state_dtype: int8}
"""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from .. import FusedMuon
from .._options.plain_values import plain
from ._names import optimizer_class
from .transformers import attach

__all__ = ["FusedOptimArgs", "FusedOptimPlugin"]

_GROUPING_KEYS = ("lr_groups", "embedding_lr", "embedding_lr_scale", "loraplus_lr_ratio")


class FusedOptimArgs(BaseModel):  # type: ignore[misc]
    """The key that the plugin adds to axolotl's configuration.

    Args:
        fused_optim: the keywords of `attach`, or only an optimizer's name.
    """

    fused_optim: dict[str, Any] | str | None = None


class FusedOptimPlugin(BasePlugin):  # type: ignore[misc]
    """Calls `attach` on axolotl's trainer, in the place of the configuration's `optimizer`."""

    def get_input_args(self) -> str:
        return f"{__name__}.FusedOptimArgs"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        given = plain(cfg.fused_optim or {})
        options = {"optimizer": given} if isinstance(given, str) else given
        is_muon = issubclass(optimizer_class(options.get("optimizer", "adamw")), FusedMuon)
        if is_muon and (keys := [key for key in _GROUPING_KEYS if getattr(cfg, key)]):
            raise ValueError(f"FusedMuon makes its own parameter groups, so remove {keys[0]}")
        attach(trainer, **options)
