"""PyTorch optimizers whose step runs at the speed of memory."""

# torch comes first, so that the compiled module finds torch's OpenMP runtime already loaded.
import torch as _torch  # noqa: F401

from . import device, ops
from ._adagrad import FusedAdagrad
from ._adam import CPUAdam, CPUAdamW, FusedAdam, FusedAdamW, HybridAdam
from ._clip import clip_grad_norm_
from ._grad_scaler import GradScaler
from ._lamb import FusedLAMB
from ._lion import FusedLion
from ._muon import FusedMuon
from ._rule import State, rule
from ._sgd import FusedSGD

__version__ = "0.1.0"

__all__ = [
    "CPUAdam",
    "CPUAdamW",
    "FusedAdagrad",
    "FusedAdam",
    "FusedAdamW",
    "FusedLAMB",
    "FusedLion",
    "FusedMuon",
    "FusedSGD",
    "GradScaler",
    "HybridAdam",
    "State",
    "clip_grad_norm_",
    "device",
    "ops",
    "rule",
]
