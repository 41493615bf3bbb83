"""Muon."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import _C, _foreign_checkpoints, _groups, _precision, _shards
from ._optimizer import FusedOptimizer, Params
from ._settings import NormGroup, Settings

_FIX = "put it in a group with use_muon=False, which gets AdamW"


class FusedMuon(FusedOptimizer):
    """torch.optim.Muon, on CUDA and CPU parameters. For a matrix p with gradient g::

        b = momentum * b + (1 - momentum) * g
        x = momentum * b + (1 - momentum) * g if nesterov else b
        x /= max(norm(x), eps)
        ns_steps times, in bfloat16:  x = a x + (b G + c G G) x,  where G = x x^T
        p -= lr * (gain * x + weight_decay * p)

    with (a, b, c) = ns_coefficients. The gain is sqrt(max(1, rows / columns)), or with
    adjust_lr_fn="match_rms_adamw" 0.2 * sqrt(max(rows, columns)).

    A group with use_muon=False, or use_fallback=True, gets AdamW instead. Its `betas` are
    (0.9, 0.95) and its `eps` 1e-8, unless it has its own.

    >>> layer = torch.nn.Linear(4, 4)
    >>> groups = [{"params": [layer.weight]}, {"params": [layer.bias], "use_muon": False}]
    >>> optimizer = FusedMuon(groups, lr=0.02)
    >>> layer(torch.ones(4)).sum().backward()
    >>> optimizer.step()
    >>> [sorted(entry) for entry in optimizer.state.values()]
    [['momentum_buffer', 'step'], ['exp_avg', 'exp_avg_sq', 'step']]

    The keywords from `maximize` on are FusedAdam's.
    """

    _schema = _C.MUON
    _is_elementwise = False

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        maximize: bool = False,
        master_weights: bool | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
        state_dtype: torch.dtype | str = torch.float32,
        max_grad_norm: float | None = None,
        norm_group: NormGroup = None,
        skip_nonfinite: bool = False,
        fuse_grad_scaler: bool | None = None,
        num_threads: int | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            **_precision.options(master_weights, stochastic_rounding, seed, state_dtype),
            **self._unless_default(maximize=maximize, differentiable=differentiable),
        }
        settings = Settings(
            max_grad_norm, skip_nonfinite, fuse_grad_scaler, num_threads, norm_group
        )
        super().__init__(params, defaults, settings)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._falls_back(param_group):
            # In `defaults`, betas would make OneCycleLR leave Muon's momentum alone.
            param_group.setdefault("betas", (0.9, 0.95))
            param_group.setdefault("eps", 1e-8)
        super().add_param_group(param_group)

    def _falls_back(self, group: Mapping[str, Any]) -> bool:
        return self._schema.for_group(group) is not self._schema

    def _fixed_options(self, group: _groups.Group) -> _groups.Group:
        return {} if self._falls_back(group) else {"decoupled_weight_decay": True}

    def _needs_count(self, group: _groups.Group) -> bool:
        return self._falls_back(group)

    def _check_new_group(self, group: _groups.Group) -> None:
        super()._check_new_group(group)
        for index, param in enumerate(group["params"]):
            self._check_param(param, group, _groups.describe(group, len(self.param_groups), index))

    def _check_param(self, param: Tensor, group: _groups.Group, what: str) -> None:
        if self._falls_back(group):
            return
        if param.ndim != 2:
            raise ValueError(
                f"Muon only supports 2D parameters, but {what} has shape "
                f"{tuple(param.shape)}: {_FIX}"
            )
        if param.is_complex():
            raise RuntimeError(f"Muon does not support complex parameters, as {what} is: {_FIX}")
        if _shards.is_sharded(param):
            raise NotImplementedError(f"Muon needs whole matrices, but {what} is a DTensor: {_FIX}")

    def _read_saved_group(self, saved: _groups.Group, index: int) -> None:
        if self._falls_back(saved) != self._falls_back(self.param_groups[index]):
            raise ValueError(f"group {index} uses Muon here or in the checkpoint, but not in both")
        if "ns_steps" not in saved:
            return super()._read_saved_group(saved, index)
        # It is some project's Muon. timm's has keys of Adam's too, and options of its own.
        if saved.get("algo", "muon") != "muon":
            evidence = f"the checkpoint's group {index} has algo={saved['algo']!r}"
            raise _foreign_checkpoints.refusal(type(self), evidence, "a variant of Muon")
        ignored = {}
        if isinstance(saved.get("ns_coefficients"), str):
            ignored["ns_coefficients"] = saved.pop("ns_coefficients")
        if self._falls_back(saved) and saved.get("fallback_lr_scale", 1) != 1:
            ignored["fallback_lr_scale"] = saved["fallback_lr_scale"]
        if ignored:
            warnings.warn(
                f"FusedMuon loads group {index}, but cannot follow {ignored}", stacklevel=1
            )

    def _buffers_of_any_group(self) -> tuple[str, ...]:
        return (*self._schema.buffers, *_C.ADAM.buffers)
