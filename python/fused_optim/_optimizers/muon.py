"""Muon."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from .. import _C
from .._options.argument_docs import arguments_as_in
from .._options.common import KEYWORDS, CommonOptions, Params
from .._options.groups import Group
from .._options.plain_values import plain
from .._options.rule_spec import RuleSpec
from .._options.settings import RankGroup
from .._options.signatures import spelling_out
from . import muon_peers
from .adam import FusedAdam
from .base import FusedOptimizer, core_of

_FIX = (
    "put it in a group with use_muon=False, which gets AdamW. fused_optim.muon_groups(model) "
    "sorts a whole model's parameters"
)
Coefficients = Sequence[float] | Sequence[Sequence[float]] | str


class _LeftOut(int):
    """A default that can be told from the same number given by the caller."""


_USUAL_ROUNDS = _LeftOut(5)
# The most that an AdamW group takes of a rate that was chosen for Muon.
_ADAMW_RATE = 1e-3


class _MuonSpec(RuleSpec):
    def check_param(self, param: Tensor, group: Group, defaults: Group, what: str) -> None:
        if (options := self.schema.matrix_options(group, defaults, 0)) is None:
            return
        shape = tuple(param.shape)
        if param.ndim < 2:
            raise ValueError(
                f"Muon only supports 2D parameters, filters and stacks of matrices, but {what} "
                f"has shape {shape}: {_FIX}"
            )
        if param.is_complex():
            raise RuntimeError(f"Muon does not support complex parameters, as {what} is: {_FIX}")
        if param.ndim == 3 and options.reading == _C.Reading.UNSAID:
            raise ValueError(
                f"{what} has shape {shape}, which Muon could read in two ways. Give its group "
                f"matrices='batch' for stacked experts or matrices='flatten' for a filter, "
                f"or {_FIX}"
            )
        rows, sizes = shape[-2 if options.reading == _C.Reading.BATCH else 0], options.split_sizes
        if sizes and sum(sizes) != rows:
            raise ValueError(
                f"split_sizes {sizes} add up to {sum(sizes)}, but {what}, of shape {shape}, has "
                f"matrices of {rows} rows"
            )

    def adapt_saved_group(self, saved: Group, index: int) -> None:
        muon_peers.translate_group(saved, index, self.falls_back(saved))


def _rounds_in(coefficients: object) -> int | None:
    """Their number, if they are a list with a triple for each round."""
    items = plain(coefficients.tolist() if isinstance(coefficients, Tensor) else coefficients)
    is_nested = isinstance(items, list | tuple) and items and isinstance(items[0], list | tuple)
    return len(items) if is_nested else None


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
    own_settings=("replica_group",),
    uses_count=False,
    proving_key="ns_steps",
    regrouping_advice=". If the checkpoint is from fused-optim 0.2.0, make that release's groups: "
    "give legacy_groups=True to muon_groups, in attach's `adamw`, or in timm's --opt-kwargs",
)


@arguments_as_in(FusedAdam)
class FusedMuon(FusedOptimizer, spec=_SPEC):
    """torch.optim.Muon, on CUDA and CPU parameters. For a matrix p with gradient g::

        b = momentum * b + (1 - momentum) * g
        x = momentum * b + (1 - momentum) * g if nesterov else b
        x /= max(norm(x), eps)
        ns_steps times, in 16 bits:  x = a x + (b G + c G G) x,  where G = x x^T
        p -= lr * (gain * x + weight_decay * p)

    The gain is sqrt(max(1, rows / columns)), or with adjust_lr_fn="match_rms_adamw"
    0.2 * sqrt(max(rows, columns)), or with "spectral_unclamped" sqrt(rows / columns).

    Args:
        momentum: the decay of the buffer b.
        nesterov: look one step of momentum ahead.
        eps: the least norm by which x is divided.
        adjust_lr_fn: None or "original" for the first gain above, or the name of another.
        ns_coefficients: (a, b, c), a list with such a triple for each round, or "polar_express".
        ns_steps: the number of rounds: by default that list's length, or else 5.
        replica_group: a process group, or "world", whose ranks have identical parameters and
            gradients, as under DDP. They share out the matrices. DTensors do so over their mesh.

    A group may say what its parameters' matrices are. With matrices="flatten" the first dimension
    is the rows, which is the default from four dimensions up. With matrices="batch" the last two
    dimensions are the matrices. `split_sizes` lists the rows of each part of a fused projection.

    A group with use_muon=False, or use_fallback=True, gets AdamW instead. Its `betas` are
    (0.9, 0.95), its `eps` is 1e-8, and its `lr` is the smaller of Muon's and 1e-3, unless it has
    its own. Under "match_rms_adamw" it shares Muon's `lr`. `muon_groups` makes a model's groups.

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
        ns_coefficients: Coefficients = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int | None = _USUAL_ROUNDS,
        adjust_lr_fn: str | None = None,
        *,
        replica_group: RankGroup = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        if ns_steps is None or ns_steps is _USUAL_ROUNDS:
            ns_steps = _rounds_in(ns_coefficients) or int(_USUAL_ROUNDS)
        super().__init__(
            params,
            {**options, "replica_group": replica_group},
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
            # ZeroRedundancyOptimizer has put the very default into each group that had no rate.
            is_filled_in = core_of(self).partition and param_group.get("lr") is self.defaults["lr"]
            if "lr" not in param_group or is_filled_in:
                param_group["lr"] = _adamw_rate({**self.defaults, **param_group})
        elif isinstance(param_group, dict) and (
            rounds := _rounds_in(param_group.get("ns_coefficients"))
        ):
            param_group.setdefault("ns_steps", rounds)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self.register_load_state_dict_pre_hook(muon_peers.arrange_state):
            super().load_state_dict(state_dict)


def _adamw_rate(options: Group) -> float | Tensor:
    """A tensor stays a tensor, which a scheduler can change under a CUDA graph."""
    rate: float | Tensor = options["lr"]
    if options["adjust_lr_fn"] == "match_rms_adamw" or rate <= _ADAMW_RATE:
        return rate
    return rate.new_full(rate.shape, _ADAMW_RATE) if isinstance(rate, Tensor) else _ADAMW_RATE
