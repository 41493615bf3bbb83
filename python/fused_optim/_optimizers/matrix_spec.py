"""What FusedMuon shares with the rules that orthogonalise: checks of shapes, and AdamW groups."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from .. import _C
from .._options.groups import Group
from .._options.plain_values import plain
from .._options.rule_spec import RuleSpec
from . import muon_spellings

FIX = (
    "put it in a group with use_muon=False, which gets AdamW. fused_optim.muon_groups(model) "
    "sorts a whole model's parameters"
)
# The most that an AdamW group takes of a rate that was chosen for the matrices.
_ADAMW_RATE = 1e-3


class MatrixSpec(RuleSpec):
    @property
    def foreign_keys(self) -> Collection[str]:
        return muon_spellings.KEYS.difference(self.always_saved)

    def translate(self, group: Group) -> None:
        muon_spellings.translate(group, self)

    def complete(self, group: Group, defaults: Group, is_filled_in: bool) -> None:
        if not self.falls_back(group):
            if rounds := rounds_in(group.get("ns_coefficients")):
                group.setdefault("ns_steps", rounds)
            if muon_spellings.asks_for_normuon(group) and defaults.get("beta2") is None:
                group.setdefault("beta2", 0.95)  # dion's default
            return

        def own(key: str, otherwise: Any) -> Any:
            is_default = is_filled_in and key in defaults and group.get(key) is defaults[key]
            return otherwise if is_default else group.get(key, otherwise)

        # In `defaults`, betas would make OneCycleLR leave Muon's momentum alone.
        beta1, beta2 = own("beta1", 0.9), own("beta2", None)  # as dion spells them
        group["betas"] = own("betas", (beta1, 0.95 if beta2 is None else beta2))
        group.setdefault("eps", 1e-8)
        group.setdefault("weight_decay", defaults.get("weight_decay", 0.0))
        if own("lr", None) is None:
            group["lr"] = _adamw_rate({**self.fixed, **defaults, **group})
        if muon_spellings.has_dions_betas(group, self):
            group["beta1"], group["beta2"] = group["betas"]
            self.translate(group)

    def check_group(self, group: Group, index: int) -> None:
        if isinstance(group.get("beta2"), bool):
            raise TypeError(
                f"beta2 of group {index} must be a number or None, not {group['beta2']}"
            )

    def check_param(self, param: Tensor, group: Group, defaults: Group, what: str) -> None:
        if (options := self.schema.matrix_options(group, defaults, 0)) is None:
            return
        super().check_param(param, group, defaults, what)
        precision = self.schema.precision_of(group, defaults, 0)
        if not ((program := precision.program_for(param.ndim)) and program.iterates):
            return
        shape = tuple(param.shape)
        if param.ndim < 2:
            raise ValueError(
                f"Muon only supports 2D parameters, filters and stacks of matrices, but {what} "
                f"has shape {shape}: {FIX}"
            )
        if param.is_complex():
            raise RuntimeError(f"Muon does not support complex parameters, as {what} is: {FIX}")
        if param.ndim == 3 and options.reading == _C.Reading.UNSAID:
            raise ValueError(
                f"{what} has shape {shape}, which Muon could read in two ways. Give its group "
                f"matrices='batch' for stacked experts or matrices='flatten' for a filter, "
                f"or {FIX}"
            )
        is_stack, sizes = options.reading == _C.Reading.BATCH, options.split_sizes
        if sizes and sum(sizes) != (rows := shape[-2 if is_stack else 0]):
            raise ValueError(
                f"split_sizes {sizes} add up to {sum(sizes)}, but {what}, of shape {shape}, has "
                f"matrices of {rows} rows"
            )
        if len(sizes) > 1 or (param.ndim > 2 and not is_stack):
            for name in precision.buffers_for(param.ndim):
                if self.schema.side_spaces.get(name) == _C.Space.COLUMNS:
                    raise ValueError(
                        f"the state {name!r} has a number for each column, so {what} can be "
                        "neither split nor flattened. Leave out split_sizes, keep that state for "
                        f"each row instead, or {FIX}"
                    )


def rounds_in(coefficients: object) -> int | None:
    """Their number, if they are a list with a triple for each round."""
    items = plain(coefficients.tolist() if isinstance(coefficients, Tensor) else coefficients)
    is_nested = isinstance(items, list | tuple) and items and isinstance(items[0], list | tuple)
    return len(items) if is_nested else None


def _adamw_rate(options: Group) -> float | Tensor:
    """A tensor stays a tensor, which a scheduler can change under a CUDA graph."""
    rate: float | Tensor = options.get("lr", _ADAMW_RATE)
    if options.get("adjust_lr_fn") == "match_rms_adamw" or rate <= _ADAMW_RATE:
        return rate
    return rate.new_full(rate.shape, _ADAMW_RATE) if isinstance(rate, Tensor) else _ADAMW_RATE
