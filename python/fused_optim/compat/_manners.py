"""What the classes of apex, DeepSpeed and ColossalAI do alike, and torch.optim's do not."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _formats, _groups, _state, _state_checks
from .._optimizer import FusedOptimizer
from .._step import Scaling

# No peer keeps masters unasked, or takes a GradScaler's scale in its kernel.
PLAIN = {"master_weights": False, "fuse_grad_scaler": False}


def refuse(**arguments: object) -> None:
    """Of arguments that the peer itself has stopped taking."""
    if given := [name for name, value in arguments.items() if value is not None]:
        raise RuntimeError(f"step() does not support {', '.join(given)}: leave that out")


def divided_by(div_scale: float) -> Scaling | None:
    return Scaling(loss_scale=div_scale) if div_scale > 0 else None


class ZeroGrad(FusedOptimizer):
    """The constructor says what zero_grad() does."""

    set_grad_none: bool

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "set_grad_none": self.set_grad_none}


class OldArguments(FusedOptimizer):
    """step() names arguments that raise. If it named grad_scaler, torch's scaler would pass one."""

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], float] | None = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        **others: None,
    ) -> float | None:
        refuse(
            grads=grads, output_params=output_params, scale=scale, grad_norms=grad_norms, **others
        )
        loss = self._evaluate(closure)
        self._update()
        return loss


class GroupStep(FusedOptimizer):
    """group["step"] counts the group's steps. Writing it sets each of its parameters' counts."""

    # Whether it is a tensor beside the parameters, so that a CUDA graph advances it.
    _counts_on_device = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).pop("_known", None)
        self._note_counts()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_counts_on_device": self._counts_on_device}

    def _note_counts(self) -> None:
        known = vars(self).setdefault("_known", {})
        known.update((id(group), (group, _stamp(group))) for group in self.param_groups)

    def _was_written(self, group: _groups.Group) -> bool:
        _, stamp = vars(self).get("_known", {}).get(id(group), (None, None))
        return "step" in group and stamp != _stamp(group)

    def _begin_step(self) -> None:
        super()._begin_step()
        for index, group in enumerate(self.param_groups):
            if self._was_written(group):
                _state_checks.check_step(group["step"], f"'step' of group {index}")
                _state_checks.check_count(group["step"], f"group {index}")
                entries = (self.state.get(param, {}) for param in group["params"])
                for entry in (entry for entry in entries if "step" in entry):
                    entry["step"] = float(group["step"])

    def _end_step(self) -> None:
        may_skip = self._scaling or self._settings.skip_nonfinite or hasattr(self, "found_inf")
        for group in (group for group in self.param_groups if group["params"]):
            if self._counts_on_device:
                device = group["params"][0].device
                group["step"] = _as_counter(group.get("step", 0), device)
                group["step"] += ~self.step_skipped.to(device)
            else:
                group["step"] = int(group.get("step", 0)) + (not (may_skip and self.step_skipped))
        self._note_counts()

    def _needs_count(self, group: _groups.Group) -> bool:
        return "step" not in group

    def _step_count(self, entry: Mapping[str, Any], group: _groups.Group) -> Tensor | float:
        """Megatron-LM makes the moments itself, and gives their count to the group."""
        if entry.get("step") is not None or "step" not in group:
            return super()._step_count(entry, group)
        has_moments = _formats.buffers_in(entry, self._schema.buffers)
        return float(group["step"]) if has_moments or self._was_written(group) else 0.0

    def _import_counts(self, group: _groups.Group, entries: list[_state.Entry]) -> None:
        count = group.get("step")
        super()._import_counts(group, entries)
        counts = [float(entry["step"]) for entry in entries if entry.get("step") is not None]
        if count is not None and "step" in group:  # one of ours, in which it may have been edited
            for entry in entries if counts and max(counts) != float(count) else ():
                entry["step"] = float(count)
            group["step"] = int(count)
        elif counts:
            group["step"] = int(max(counts))


def _stamp(group: _groups.Group) -> object:
    count = group.get("step")
    return (id(count), count._version) if isinstance(count, Tensor) else count


def _as_counter(count: Tensor | int, device: torch.device) -> Tensor:
    if isinstance(count, Tensor) and (count.device, count.dtype) == (device, torch.int32):
        return count
    return torch.full((1,), int(count), dtype=torch.int32, device=device)
