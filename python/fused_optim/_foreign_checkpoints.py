"""Recognising the checkpoint of another optimizer, whose state and options would be misread."""

from collections.abc import Collection, Mapping
from typing import Any

from . import _formats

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
# RAdam has no key of its own. Its state is Adam's, and so are its groups but for `amsgrad`.
_RADAM_KEYS = {"betas", "eps", "decoupled_weight_decay", "foreach"}


def refusal(cls: type, evidence: str, owner: str) -> ValueError:
    return ValueError(f"{evidence}, so it is from {owner}; {cls.__name__} cannot load it")


def check_group(cls: type, saved: Collection[str], own: Collection[str], index: int) -> None:
    """`saved` and `own` are the keys of the checkpoint's group and of the optimizer's."""
    for key, owner in _GROUP_KEYS.items():
        if key in saved and key not in own:
            raise refusal(cls, f"the checkpoint's group {index} has {key!r}", owner)


def check_is_not_radam(cls: type, saved: Mapping[str, Any], index: int) -> None:
    if saved.keys() >= _RADAM_KEYS and saved.keys() & _GROUP_KEYS.keys() == {"betas"}:
        evidence = f"the checkpoint's group {index} has torch.optim.Adam's keys but for 'amsgrad'"
        raise refusal(cls, evidence, "RAdam")


def check_entry(cls: type, entry: Mapping[Any, Any], buffers: tuple[str, ...], what: str) -> None:
    for key in entry.keys() - _formats.keys_of(buffers):
        if str(key).startswith(_BUFFERS) and entry[key] is not None:
            raise refusal(cls, f"the state of {what} has {key!r}", "another optimizer")
