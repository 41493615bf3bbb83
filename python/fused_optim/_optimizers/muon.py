"""Muon."""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from .. import _C
from .._options.argument_docs import arguments_as_in
from .._options.common import KEYWORDS, CommonOptions, Params
from .._options.groups import Group
from .._options.settings import RankGroup
from .._options.signatures import spelling_out
from . import muon_peers
from .adam import FusedAdam
from .base import FusedOptimizer
from .matrix_spec import MatrixSpec
from .orthogonalize import USUAL_COEFFICIENTS, USUAL_ROUNDS, Coefficients, rounds_for


class _MuonSpec(MatrixSpec):
    def adapt_saved_group(self, saved: Group, index: int) -> None:
        muon_peers.translate_group(saved, index, self.falls_back(saved))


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
    saved_if_not={"beta2": None, "cautious_weight_decay": False},
    fixed={"decoupled_weight_decay": True, "scale_eps": False, "safety_factor": 1.0},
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

    With `beta2` this is NorMuon, as dion has it. Before the last line above::

        v = beta2 * v + (1 - beta2) * (each row's mean of x**2)
        y = x / (sqrt(v) + 1e-8)
        x = y * norm(x) / norm(y)

    Args:
        momentum: the decay of the buffer b.
        nesterov: look one step of momentum ahead.
        eps: the least norm by which x is divided.
        adjust_lr_fn: None or "original" for the first gain above, or the name of another.
        ns_coefficients: (a, b, c), a list with such a triple for each round, or "polar_express".
        ns_steps: the number of rounds: by default that list's length, or else 5.
        beta2: the decay of NorMuon's v. None is Muon, which has no such state.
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
        ns_coefficients: Coefficients = USUAL_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int | None = USUAL_ROUNDS,
        adjust_lr_fn: str | None = None,
        *,
        beta2: float | Tensor | None = None,
        cautious_weight_decay: bool = False,
        replica_group: RankGroup = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            params,
            {**options, "replica_group": replica_group},
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=rounds_for(ns_steps, ns_coefficients),
            adjust_lr_fn=adjust_lr_fn,
            beta2=beta2,
            cautious_weight_decay=cautious_weight_decay,
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self.register_load_state_dict_pre_hook(muon_peers.arrange_state):
            super().load_state_dict(state_dict)
