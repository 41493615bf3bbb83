"""What the rules in `extras` need, beside their arithmetic, to stand in for their own packages."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._options.groups import Group
from .._options.tables import Tables
from .._runtime.entry import entry_point
from .._step import modes
from .base import core_of
from .rule import RuleOptimizer, TracedSpec, like_adam


def following(spec: type[TracedSpec]) -> Callable[[type[RuleOptimizer]], type[RuleOptimizer]]:
    """As like_adam, and gives the rule that class's methods."""

    def change(cls: type[RuleOptimizer]) -> type[RuleOptimizer]:
        old = cls._spec
        cls._spec = spec(**{f.name: getattr(old, f.name) for f in dataclasses.fields(old)})
        return like_adam(cls)

    return change


def _check_positive(index: int, **values: Any) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"Invalid {name}: {value} in group {index}; it must be above 0")


class ProdigySpec(TracedSpec):
    def check_group(self, group: Group, index: int) -> None:
        _check_positive(index, d0=group["d0"], eps=group["eps"])
        if group["slice_p"] != 1:
            raise ValueError(
                f"Prodigy cannot follow slice_p={group['slice_p']} in group {index}. Leave it out: "
                "`state_dtype` and `offload` save memory here"
            )
        if group["fsdp_in_use"]:
            raise ValueError(
                f"Prodigy cannot follow fsdp_in_use=True in group {index}. Leave it out: the sums "
                "span the shards of fully_shard anyway, and any other ranks that `norm_group` names"
            )

    def adapt_saved_entry(self, saved: dict[str, Any], param: Tensor, group: Group) -> None:
        """prodigyopt flattens two arrays, keeps one zero for many, and may keep no mean."""
        for key in ("s", "p0"):
            array = saved.get(key)
            if isinstance(array, Tensor) and array.shape in {(), (param.numel(),)} - {param.shape}:
                saved[key] = array.expand(param.numel()).reshape(param.shape)
        if group["betas"][0] == 0 and isinstance(saved.get("exp_avg_sq"), Tensor):
            saved.setdefault("exp_avg", torch.zeros_like(saved["exp_avg_sq"]))


class CameSpec(TracedSpec):
    def check_group(self, group: Group, index: int) -> None:
        _check_positive(index, clip_threshold=group["clip_threshold"])

    def adapt_saved_entry(self, saved: dict[str, Any], param: Tensor, group: Group) -> None:
        """came-pytorch leaves out the reduced dimension, and saves the weights' size."""
        saved.pop("RMS", None)
        for key in self.schema.side_spaces:
            if isinstance(array := saved.get(key), Tensor) and array.ndim < param.ndim:
                saved[key] = array.unsqueeze(-1 if key.endswith("row") else -2)


class ScheduleFreeSpec(TracedSpec):
    @property
    def constant_keys(self) -> Group:
        return {**super().constant_keys, modes.MODE: False}

    @property
    def other_arrays(self) -> tuple[str, ...]:
        return (modes.BACKUP,)

    def check_group(self, group: Group, index: int) -> None:
        _check_positive(index, **{"betas[0]": group["betas"][0]})

    def check_step(self, groups: list[Group]) -> None:
        if not groups[0][modes.MODE]:
            raise RuntimeError(
                "a schedule-free optimizer cannot step in evaluation mode, in which it starts. "
                "Call optimizer.train() before training, and optimizer.eval() before evaluating "
                "or saving the model"
            )

    def adapt_saved_entry(self, saved: dict[str, Any], param: Tensor, group: Group) -> None:
        """schedulefree counts only each group's steps."""
        if "step" not in saved:
            saved["step"] = group["k"]


class ScheduleFree(RuleOptimizer):
    """Its parameters hold either the weights to train, or those to evaluate."""

    @entry_point
    def train(self) -> None:
        """Gives the parameters the weights to train, exactly as `eval` found them."""
        modes.to_training(core_of(self), Tables.of(self))

    @entry_point
    def eval(self) -> None:
        """Gives the parameters the weights to evaluate and to keep. A step then raises."""
        modes.to_evaluation(core_of(self), Tables.of(self))


def schedule_free(cls: type[RuleOptimizer]) -> type[ScheduleFree]:
    """For a rule that has the state `z`, and takes betas[0] as schedulefree does."""
    members = {key: vars(cls)[key] for key in ("__module__", "__doc__", "__init__", "_spec")}
    return following(ScheduleFreeSpec)(type(cls.__name__, (ScheduleFree,), members))  # type: ignore[return-value]
