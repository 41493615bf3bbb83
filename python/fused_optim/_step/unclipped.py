"""Measuring the gradients before a trainer clips them, which would hide any spike from the step."""

import torch
from torch import Tensor

from .._options.tables import Tables
from .._runtime.entry import entry_point
from .._sharding import gradients
from .._sharding.ranks import Ranks
from .._tensors import clip, results, shards
from .core import Core
from .request import Unclipped

_WHAT = "a parameter of the optimizer"


@entry_point
def measure(core: Core, tables: Tables, loss_scale: Tensor | None = None) -> Unclipped:
    """A collective, if the step's own norm is one. `loss_scale` is by default that of the step."""
    params = [param for param in tables.params() if param.grad is not None]
    grads = [gradients.local_gradient(p, gradients.redistributed(p, p.grad), _WHAT) for p in params]
    norms = torch.empty(0, dtype=torch.float64, device=results.CPU)
    if grads:
        norms = clip.norm_of_each(grads, 2.0, lambda _: f"the gradient of {_WHAT}")
    total = None
    if core.norm_group is not None or any(map(shards.is_sharded, tables.params())):
        total = Ranks(tables.groups, params, core.norm_group).agree(norms, norms.new_zeros(1)).norm
    return Unclipped(params, norms, norms.norm() if total is None else total, loss_scale)
