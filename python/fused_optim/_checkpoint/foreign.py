"""Recognising the checkpoint of another optimizer, whose state and options would be misread."""

from collections.abc import Collection, Mapping
from typing import Any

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
# How the names of optimizers' buffers begin. Any other key of the state may be a trainer's own.
_BUFFERS = ("exp_avg", "exp_inf", "max_exp_avg", "momentum_buffer", "square_avg", "acc_delta")


def check_group(core: Core, saved: Collection[str], own: Collection[str], index: int) -> None:
    """`saved` and `own` are the keys of the checkpoint's group and of the optimizer's."""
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
