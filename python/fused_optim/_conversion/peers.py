"""How other libraries' optimizers keep their settings and their state."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._checkpoint import bitsandbytes, peers
from .._checkpoint.deferred import Deferred
from .._optimizers.adafactor import from_transformers
from .._options.groups import Group
from .._runtime import step_hooks
from .._state.builder import Entry
from .._tensors import shards
from .blueprint import Translation

_ATTRIBUTES = (
    *("adagrad_w_mode", "adam_w_mode", "capturable", "fp32_optimizer_states"),
    *("set_grad_none", "use_nvlamb", "wd_after_momentum"),
)


def _refuse(owner: str, setting: str, value: object) -> None:
    raise ValueError(f"fused_optim cannot follow {setting}={value!r} of {owner}. Leave it out")


def state_of_adagrad(optimizer: Any) -> dict[Any, Any]:
    """torch makes it in the constructor, where a trainer may yet replace the parameters."""
    initial = optimizer.defaults["initial_accumulator_value"]
    return {
        param: entry
        for param, entry in optimizer.state.items()
        if entry.get("step", 1) != 0 or (shards.local_part(entry["sum"]) != initial).any()
    }


def of_torchtitan(optimizer: Any) -> dict[str, Any]:
    """Its moment_dtype="bfloat16" shows only in the hook that makes such moments."""
    hooks = step_hooks.before_step(optimizer)
    is_narrow = any(getattr(hook, "__name__", None) == "initialize_moments" for hook in hooks)
    return {"state_dtype": "bfloat16" if is_narrow else "float32"}


def of_bitsandbytes(optimizer: Any) -> dict[str, Any]:
    """Embeddings that it was told to keep in 32 bits get our 8, whose rounding is unbiased."""
    args, name = optimizer.args, f"bitsandbytes' {type(optimizer).__name__}"
    for key, usual in {"max_unorm": 0, "skip_zeros": False, "percentile_clipping": 100}.items():
        if getattr(args, key, usual) != usual:
            _refuse(name, key, getattr(args, key))
    if args.optim_bits not in (8, 32):
        _refuse(name, "optim_bits", args.optim_bits)
    manager, own = optimizer.mng, {id(p) for g in optimizer.param_groups for p in g["params"]}
    overridden = [
        *manager.pid2config.items(),
        *((id(getattr(m, key, None)), c) for m, key, c in manager.module_weight_config_triple),
    ]
    for key, value in (item for param, c in overridden if param in own for item in c.items()):
        if key != "optim_bits" or value not in (32, args.optim_bits):
            raise ValueError(
                f"GlobalOptimManager gives a parameter of {name} its own {key}={value!r}, which "
                "fused_optim cannot follow. Put that parameter into a group of its own"
            )
    return {
        "state_dtype": "int8" if args.optim_bits == 8 else "float32",
        "offload": "auto" if optimizer.is_paged else None,
    }


def _sgd_group(group: Group) -> None:
    """Its kernel reads neither the dampening, which is the second of `betas`, nor `eps`."""
    if "betas" in group and group.get("eps", 0) == 0:
        group["momentum"] = group.pop("betas")[0]
        group.pop("eps", None)


def _adagrad_group(group: Group) -> None:
    if tuple(group.get("betas", ())) == (0, 0):
        del group["betas"]


def _ademamix_group(group: Group) -> None:
    group.update({key: group[key] or 1 for key in group.keys() & {"t_alpha", "t_beta3"}})


def _naming(*names: str | tuple[str, ...]) -> Any:
    return functools.partial(bitsandbytes.rename, names=names, what="a parameter")


BNB_SGD = Translation(_sgd_group, _naming("momentum_buffer"), ("betas",))
BNB_ADAGRAD = Translation(_adagrad_group, _naming("sum"))
BNB_ADEMAMIX = Translation(_ademamix_group, _naming(("exp_avg", "exp_avg_slow"), "exp_avg_sq"))


def of_torchao(optimizer: Any) -> dict[str, Any]:
    has_4_bits = any(cls.__name__.endswith("4bit") for cls in type(optimizer).__mro__)
    coded = "int4" if has_4_bits else "int8"
    return {
        "decoupled_weight_decay": optimizer.is_adamw,
        "stochastic_rounding": bool(optimizer.bf16_stochastic_round),
        "state_dtype": "float32" if optimizer.block_size == math.inf else coded,
    }


def _torchao_entry(entry: Entry, param: Tensor) -> None:
    def decode(coded: Any) -> Tensor:
        return shards.spread_like(param, coded.dequantize(torch.float32))

    for key, value in entry.items():
        if hasattr(local := shards.local_part(value), "codes"):
            entry[key] = Deferred(value.shape, torch.float32, functools.partial(decode, local))


TORCHAO = Translation(entry=_torchao_entry)
ADAFACTOR = Translation(from_transformers)


_OPTIMI_BETAS, _OPTIMI_MODES = ("beta1", "beta2"), ("decouple_lr", "gradient_release")


def _optimi_group(group: Group) -> None:
    for key in _OPTIMI_MODES:
        if group.get(key):
            _refuse("optimi's optimizer", key, group[key])
    if not group.keys().isdisjoint(_OPTIMI_BETAS):
        group["betas"] = tuple(map(group.pop, _OPTIMI_BETAS, group.get("betas", (None, None))))
        group["triton"] = False  # else its hook would add to our state after each load


def _optimi_entry(entry: Entry, param: Tensor) -> None:
    """Masters take the place of its compensated sums, which hold less than one rounding."""
    for key in ("eps_sq", "kahan_comp", "mean_square"):
        entry.pop(key, None)


OPTIMI = Translation(_optimi_group, _optimi_entry, _OPTIMI_BETAS + _OPTIMI_MODES)


def of_apex_or_deepspeed(optimizer: Any) -> dict[str, Any]:
    """16-bit parameters get masters, which the compat classes by themselves would not give them."""
    keywords = {key: bool(vars(optimizer)[key]) for key in vars(optimizer).keys() & _ATTRIBUTES}
    keywords["adamw_mode"] = keywords.get("adam_w_mode", True)
    keywords["eps_inside_sqrt"] = getattr(optimizer, "eps_mode", 1) == 0
    return {**keywords, "master_weights": None}


def state_of_apex_adam(optimizer: Any) -> dict[Any, Any]:
    """It keeps masters outside its state, and updates only those of float16 parameters."""
    state = dict(optimizer.state)
    masters = getattr(optimizer, "param_groups_master", ())
    for group, kept in zip(optimizer.param_groups, masters, strict=False):
        for param, master in zip(group["params"], kept["params"], strict=True):
            if master is not None and param.dtype == torch.float16 and state.get(param):
                state[param] = {**state[param], peers.KEY: master}
    return state
