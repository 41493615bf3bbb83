"""What makes a step during backward wrong."""

import gc
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer


def check_options(optimizer: "FusedOptimizer") -> None:
    settings = optimizer._settings
    if not optimizer._is_elementwise:
        _refuse(f"{type(optimizer).__name__}'s rule is not element-wise")
    if settings.max_grad_norm:
        _refuse("max_grad_norm needs the norm of all gradients before the first update")
    if settings.skip_nonfinite:
        _refuse("skip_nonfinite must see all gradients before the first update")
    if settings.fuse_grad_scaler:
        _refuse("fuse_grad_scaler skips on overflow, so must see all gradients before an update")


def check_surroundings(optimizer: "FusedOptimizer") -> None:
    """Neither DDP nor a GradScaler marks its tensors, so this searches the heap for them."""
    if _find_obstacle(optimizer):
        gc.collect()  # it may be garbage
        if reason := _find_obstacle(optimizer):
            _refuse(reason)


def _find_obstacle(optimizer: "FusedOptimizer") -> str | None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if any(getattr(param, "_is_flat_param", False) for param in params):
        return "FullyShardedDataParallel has not yet reduced the gradients; use fully_shard"
    ours = set(map(id, params))
    for found in _instances_of(DistributedDataParallel, torch.amp.GradScaler):
        if isinstance(found, DistributedDataParallel):
            if "reducer" in vars(found) and not ours.isdisjoint(map(id, found.parameters())):
                return "DistributedDataParallel (DDP) has not yet reduced the gradients"
        elif vars(found).get("_scale") is not None and optimizer._settings.fuse_grad_scaler is None:
            return (
                "a GradScaler is in use, and must see all gradients to skip on overflow. If it "
                "does not scale this loss, pass fuse_grad_scaler=False"
            )
    return None


def _instances_of(*bases: type) -> list[Any]:
    classes = list(bases)
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"step_in_backward cannot be used: {reason}")
