"""Sparse gradients. The kernels take copies of the rows that one has, or else a dense copy."""

import torch
from torch import Tensor

from .. import _C
from .._options.groups import Group
from .._runtime import cuda_graphs
from .._state import formats
from .._tensors import layouts, shards
from .core import Core


def summed(core: Core, weights: Tensor, grad: Tensor, what: str) -> Tensor:
    """With each row once. Repeated rows are added in float32 or wider."""
    if core.spec.moves_unused_rows is None:
        raise RuntimeError(
            f"{what} is sparse, which {core.name} cannot take. Give that parameter to FusedSGD, "
            "FusedAdagrad or torch.optim.SparseAdam, or make its layer with sparse=False"
        )
    cuda_graphs.refuse(f"{what}, which is sparse")
    layouts.check_floating(grad, what)
    return (
        grad.detach().to(torch.promote_types(grad.dtype, formats.plain_dtype(weights))).coalesce()
    )


def leaves_other_rows(
    core: Core, param: Tensor, group: Group, precision: _C.GroupPrecision
) -> bool:
    """Whether the step needs nothing of the rows that the gradient lacks."""
    amounts = [group.get(key, 0) for key in core.spec.moves_unused_rows or ()]
    has_blocks = precision.buffers_for(2) and precision.is_coded
    needs_all = precision.averages or core.settings.statistics or has_blocks
    is_plain = layouts.is_native(param) and not shards.is_sharded(param) and param.ndim > 0
    return is_plain and not needs_all and not any(isinstance(x, Tensor) or x for x in amounts)
