"""Recognising the checkpoint of another optimizer, whose state and options would be misread."""

from collections.abc import Collection, Mapping
from typing import Any

from .._options.rule_spec import NAME_KEY
from .._state import formats
from .._step.core import Core

# Group keys that show which optimizer saved them, unless ours has them too.
_GROUP_KEYS = {
    "amsgrad": "Adam",
    "centered": "RMSprop",
    "d": "Adafactor",
    "etas": "Rprop",
    "grad_averaging": "LAMB",
    "initial_accumulator_value": "Adagrad",
    "lambd": "ASGD",
    "line_search_fn": "LBFGS",
    "max_coeff": "DeepSpeed's FusedLamb",
    "momentum_decay": "NAdam",
    "ns_steps": "Muon",
    "dampening": "SGD",
    "nesterov": "SGD",
    "rho": "Adadelta",
    "betas": "an Adam-like optimizer",
}
# Options that change the update in other libraries, each with the value that leaves it as ours.
_UNFOLLOWED = {
    "always_adapt": False,
    "caution": False,
    "cautious": False,
    "cautious_weight_decay": False,
    "correct_bias": True,
    "corrected_weight_decay": False,
    "decouple_lr": False,
    "trust_clip": False,
}
# How the names of optimizers' buffers begin. Any other key of the state may be a trainer's own.
_BUFFERS = ("exp_avg", "exp_inf", "max_exp_avg", "momentum_buffer", "square_avg", "acc_delta")


def check_group(core: Core, saved: Mapping[str, Any], own: Collection[str], index: int) -> None:
    """`saved` is the checkpoint's group, and `own` has the keys of the optimizer's."""
    if (name := saved.get(NAME_KEY)) not in (None, core.spec.marks.get(NAME_KEY)):
        raise ValueError(
            f"the checkpoint's group {index} is from the rule {name}, whose state may mean "
            f"something else to {core.name}. If the two keep the same state, delete {NAME_KEY!r} "
            "from the checkpoint's groups"
        )
    for key, neutral in _UNFOLLOWED.items():
        if key not in own and bool(saved.get(key, neutral)) != neutral:
            raise ValueError(
                f"the checkpoint's group {index} has {key}={saved[key]!r}, which {core.name} "
                "cannot follow. To go on without it, delete the key from the checkpoint's groups"
            )
    for key, owner in () if core.spec.proving_key in saved else _GROUP_KEYS.items():
        if key in saved and key not in own:
            raise _refusal(core, f"the checkpoint's group {index} has {key!r}", owner)


def check_lookalikes(core: Core, saved: Collection[str], index: int) -> None:
    for name, has, lacks in core.spec.lookalikes:
        if all(key in saved for key in has) and not any(key in saved for key in lacks):
            raise _refusal(
                core, f"the checkpoint's group {index} has {has} but no {lacks[0]!r}", name
            )


def check_entry(core: Core, entry: Mapping[Any, Any], what: str) -> None:
    for key in entry.keys() - formats.keys_of(core.spec.buffers):
        if str(key).startswith(_BUFFERS) and entry[key] is not None:
            raise _refusal(core, f"the state of {what} has {key!r}", "another optimizer")


def _refusal(core: Core, evidence: str, owner: str) -> ValueError:
    return ValueError(f"{evidence}, so it is from {owner}; {core.name} cannot load it")
