"""What the rules in `extras` need, beside their arithmetic, to stand in for their own packages."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._options.groups import Group
from .._options.rule_spec import NAME_KEY, Initial
from .._options.tables import Tables
from .._runtime.entry import entry_point
from .._state import shared
from .._step import modes
from .._tensors import shards
from .base import core_of
from .rule import RuleOptimizer, TracedSpec, like_adam


def following(spec: type[TracedSpec]) -> Callable[[type[RuleOptimizer]], type[RuleOptimizer]]:
    """As like_adam, and gives the rule that class's methods."""

    def change(cls: type[RuleOptimizer]) -> type[RuleOptimizer]:
        old = cls._spec
        cls._spec = spec(**{f.name: getattr(old, f.name) for f in dataclasses.fields(old)})
        signature = inspect.signature(cls.__init__)
        usual = cls._spec.saved_if_not
        vars(cls.__init__)["__signature__"] = signature.replace(
            parameters=[
                each.replace(default=usual.get(name, each.default))
                for name, each in signature.parameters.items()
            ]
        )
        return like_adam(cls)

    return change


def _check_positive(index: int, **values: Any) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"Invalid {name}: {value} in group {index}; it must be above 0")


class _EstimatingSpec(TracedSpec):
    """Of a rule that estimates `d`."""

    # The original's options that must keep their defaults, each with any advice.
    unfollowed: ClassVar[dict[str, tuple[object, str]]]

    def check_group(self, group: Group, index: int) -> None:
        super().check_group(group, index)
        self._check_followed(group, index)
        _check_positive(index, d0=group["d0"], eps=group["eps"])
        if group["beta3"] is not None and not 0 <= group["beta3"] < 1:
            raise ValueError(
                f"Invalid beta3: {group['beta3']} in group {index}; it must be from 0 to below 1"
            )

    def check_step(self, groups: list[Group]) -> None:
        super().check_step(groups)
        for index, group in enumerate(groups):
            self._check_followed(group, index)

    def _check_followed(self, group: Group, index: int) -> None:
        for key, (usual, advice) in self.unfollowed.items():
            if group[key] != usual:
                raise ValueError(
                    f"{self.marks[NAME_KEY]} cannot follow {key}={group[key]} in group {index}. "
                    f"Leave it out{advice}"
                )


class ProdigySpec(_EstimatingSpec):
    unfollowed: ClassVar = {
        "slice_p": (1, ": `state_dtype` and `offload` save memory here"),
        "fsdp_in_use": (
            False,
            ": the sums span the shards of fully_shard anyway, and any other ranks that "
            "`norm_group` names",
        ),
    }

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
                "a schedule-free optimizer cannot step in evaluation mode. "
                "Call optimizer.train() before training, and optimizer.eval() before evaluating "
                "or saving the model"
            )

    def adapt_saved_entry(self, saved: dict[str, Any], param: Tensor, group: Group) -> None:
        """schedulefree counts only each group's steps."""
        if "step" not in saved:
            saved["step"] = group["k"]


class ProdigyPlusSpec(_EstimatingSpec, ScheduleFreeSpec):
    unfollowed: ClassVar = {
        **dict.fromkeys(["factored_fp32", "use_schedulefree"], (True, "")),
        **dict.fromkeys(["split_groups_mean", "use_speed", "use_focus", "use_adopt"], (False, "")),
        **dict.fromkeys(["use_cautious", "use_grams", "use_orthograd"], (False, "")),
        "fused_back_pass": (False, ": `offload='gradients'` saves that memory here"),
    }

    def __init__(self, **fields: Any) -> None:
        fields["saved_if_not"] = {"stochastic_rounding": None}
        super().__init__(**fields)
        self.schema.least_factored, self.schema.avoids_masters = 32, True

    @property
    def constant_keys(self) -> Group:
        return {**super().constant_keys, modes.MODE: True}

    def initial_values(self, group: Group, defaults: Group) -> Mapping[str, Initial]:
        def unset_samples(param: Tensor) -> Tensor:
            samples = torch.zeros((), device=shards.local_part(param).device)
            return shards.own_part(_spread(samples, math.inf, param), param)

        return {"p0": unset_samples}

    def check_group(self, group: Group, index: int) -> None:
        super().check_group(group, index)
        for key in ("prodigy_steps", "schedulefree_c"):
            if group[key] < 0:
                raise ValueError(f"Invalid {key}: {group[key]} in group {index}; 0 turns it off")

    def check_step(self, groups: list[Group]) -> None:
        """Groups that share one estimate each compute it, from the first group's old values."""
        super().check_step(groups)
        splits = groups[0]["split_groups"]
        of_estimate = (
            () if splits else ("betas", "beta3", "d0", "d_coef", "d_limiter", "prodigy_steps")
        )
        for index, group in enumerate(groups):
            for key in ("split_groups", *of_estimate):
                if not shared.are_equal(group[key], groups[0][key]):
                    raise ValueError(
                        f"groups 0 and {index} differ in `{key}`, but one of them has "
                        "split_groups=False and so shares its estimate. The original sets that "
                        "for a lone group. Set split_groups=True in every group, or make them agree"
                    )
        if not splits:
            shared.follow_first(("d", "d_prev", "d_numerator", "d_denom"), groups)

    def adapt_saved_group(self, saved: Group, index: int) -> None:
        translate_prodigy_plus(saved)

    def adapt_saved_entry(self, saved: dict[str, Any], param: Tensor, group: Group) -> None:
        """The original keeps only its samples, and names as rows whichever factor is shorter."""
        if "step" in saved:
            return
        saved["step"] = max(group["k"] - 1, 1)
        rows, columns = saved.pop("exp_avg_sq_metadata", (1, 0))
        if rows < columns:
            keys = "exp_avg_sq_row", "exp_avg_sq_col"
            saved.update(zip(keys, [saved.get(key) for key in reversed(keys)], strict=True))
        for key, unsampled in ("s", 0.0), ("p0", math.inf):  # it frees both at prodigy_steps
            saved[key] = _spread(torch.as_tensor(saved.get(key, unsampled)).cpu(), unsampled, param)


def translate_prodigy_plus(group: Group) -> None:
    """Drops what means nothing between two steps, or only with options that we do not follow."""
    if "shared_d" not in group:
        return
    if group.pop("optimiser_version", (1,))[0] != 2:
        raise ValueError("only version 2 of prodigy-plus-schedule-free can be followed")
    for key in ("shared_d", "running_weight_sum", "running_d_denom"):
        group.pop(key, None)
    for kind in ("running", "prev", "max"):
        group.pop(f"{kind}_d_numerator", None)
    if group.get("stochastic_rounding"):  # which is our default, and leaves float16 its masters
        del group["stochastic_rounding"]


def _spread(samples: Tensor, others: float, param: Tensor) -> Tensor:
    """A whole tensor like the parameter, with the samples at every eleventh element."""
    flat = samples.new_full((param.numel(),), others, dtype=torch.bfloat16)
    if samples.shape not in ((), flat[::11].shape):
        raise ValueError(
            f"{samples.numel()} samples do not fit a parameter of shape {tuple(param.shape)}"
        )
    flat[::11] = samples
    return flat.view(param.shape)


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


def schedule_free(spec: type[TracedSpec]) -> Callable[[type[RuleOptimizer]], type[ScheduleFree]]:
    """For a rule that has the state `z`, and takes betas[0] as schedulefree does."""

    def change(cls: type[RuleOptimizer]) -> Any:
        members = {key: vars(cls)[key] for key in ("__module__", "__doc__", "__init__", "_spec")}
        return following(spec)(type(cls.__name__, (ScheduleFree,), members))

    return change
