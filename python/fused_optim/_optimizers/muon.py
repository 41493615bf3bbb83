"""Muon."""

import warnings
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from .. import _C
from .._options.common import KEYWORDS, CommonOptions, Params
from .._options.groups import Group
from .._options.rule_spec import RuleSpec
from .._options.signatures import spelling_out
from .._tensors import shards
from .base import FusedOptimizer

_FIX = "put it in a group with use_muon=False, which gets AdamW"


class _MuonSpec(RuleSpec):
    def check_param(self, param: Tensor, group: Group, what: str) -> None:
        if self.falls_back(group):
            return
        if param.ndim != 2:
            raise ValueError(
                f"Muon only supports 2D parameters, but {what} has shape "
                f"{tuple(param.shape)}: {_FIX}"
            )
        if param.is_complex():
            raise RuntimeError(f"Muon does not support complex parameters, as {what} is: {_FIX}")
        if shards.is_sharded(param):
            raise NotImplementedError(f"Muon needs whole matrices, but {what} is a DTensor: {_FIX}")

    def adapt_saved_group(self, saved: Group, index: int) -> None:
        """timm's Muon has options that ours lacks."""
        if saved.get("algo", "muon") != "muon":
            raise ValueError(
                f"the checkpoint's group {index} has algo={saved['algo']!r}, so it is from a "
                "variant of Muon; FusedMuon cannot load it"
            )
        ignored = {}
        if isinstance(saved.get("ns_coefficients"), str):
            ignored["ns_coefficients"] = saved.pop("ns_coefficients")
        if self.falls_back(saved) and saved.get("fallback_lr_scale", 1) != 1:
            ignored["fallback_lr_scale"] = saved["fallback_lr_scale"]
        if ignored:
            message = f"FusedMuon loads group {index}, but cannot follow {ignored}"
            warnings.warn(message, stacklevel=1)


_SPEC = _MuonSpec(
    _C.MUON,
    (
        "lr",
        "weight_decay",
        "momentum",
        "nesterov",
        "ns_coefficients",
        "eps",
        "ns_steps",
        "adjust_lr_fn",
    ),
    fixed={"decoupled_weight_decay": True},
    uses_count=False,
    proving_key="ns_steps",
)


class FusedMuon(FusedOptimizer, spec=_SPEC):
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

    The other keywords are FusedAdam's.
    """

    @spelling_out(KEYWORDS)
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
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            params,
            options,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if _SPEC.falls_back(param_group):
            # In `defaults`, betas would make OneCycleLR leave Muon's momentum alone.
            param_group.setdefault("betas", (0.9, 0.95))
            param_group.setdefault("eps", 1e-8)
        super().add_param_group(param_group)
