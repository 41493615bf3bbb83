"""PyTorch optimizers whose step runs at the speed of memory."""

import importlib as _importlib
import sys as _sys
from types import ModuleType as _ModuleType

# torch comes first, so that the compiled module finds torch's OpenMP runtime already loaded.
import torch as _torch  # noqa: F401

from . import _C, _self_check, device, distributed, ops  # noqa: F401
from ._checkpoint.pickles import add_released_modules as _add_released_modules
from ._conversion.convert import convert
from ._optimizers.adafactor import FusedAdafactor
from ._optimizers.adagrad import FusedAdagrad
from ._optimizers.adam import CPUAdam, CPUAdamW, FusedAdam, FusedAdamW, HybridAdam
from ._optimizers.grad_scaler import GradScaler
from ._optimizers.lamb import FusedLAMB
from ._optimizers.lion import FusedLion
from ._optimizers.muon import FusedMuon
from ._optimizers.muon_groups import muon_groups
from ._optimizers.orthogonalize import orthogonalize
from ._optimizers.rule import rule, sum_over_parameters
from ._optimizers.rule_states import State
from ._optimizers.sgd import FusedSGD
from ._options.offload import Offload
from ._runtime import admission as _admission
from ._runtime import libraries as _libraries
from ._tensors.clip import clip_grad_norm_
from ._weights.offload import offload_weights
from .estimate import estimate

__version__ = "0.3.0"

__all__ = [
    "CPUAdam",
    "CPUAdamW",
    "FusedAdafactor",
    "FusedAdagrad",
    "FusedAdam",
    "FusedAdamW",
    "FusedLAMB",
    "FusedLion",
    "FusedMuon",
    "FusedSGD",
    "GradScaler",
    "HybridAdam",
    "Offload",
    "State",
    "clip_grad_norm_",
    "convert",
    "device",
    "distributed",
    "estimate",
    "muon_groups",
    "offload_weights",
    "ops",
    "orthogonalize",
    "rule",
    "sum_over_parameters",
]

_C.connect(_libraries, _admission.admit)

# Pickles name a class or a function by its __module__, which must outlive any move of our files.
for _name in set(__all__) - {"device", "distributed", "ops"}:
    globals()[_name].__module__ = __name__
_add_released_modules(_sys.modules[__name__])


def _import_extras(name: str) -> _ModuleType:
    """`extras` is imported when it is first used, because tracing its rules takes a moment."""
    if name != "extras":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(".extras", __name__)


globals()["__getattr__"] = _import_extras  # so that type checkers still refuse unknown names
