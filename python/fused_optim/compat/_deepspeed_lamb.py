"""DeepSpeed's LAMB, which is not apex's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fused_optim

from .. import _C
from .._optimizers import lamb
from .._optimizers.base import core_of, evaluate, update
from .._options.argument_docs import arguments_as_in
from .._options.common import Betas, Params
from .._options.tables import Tables
from .._step.request import StepRequest
from ._arguments import OF_CLASSES, OF_STEPS
from ._mixins import PLAIN

_SPEC = dataclasses.replace(
    lamb.SPEC,
    schema=_C.DEEPSPEED_LAMB,
    always_saved=(*lamb.SPEC.always_saved, "max_coeff", "min_coeff"),
    saved_if_not={**lamb.SPEC.saved_if_not, "eps_inside_sqrt": False},
)


@arguments_as_in(OF_CLASSES)
class FusedLamb(fused_optim.FusedLAMB, spec=_SPEC):
    """With FusedAdam's m and v::

        u = m / (sqrt(v + eps) if eps_inside_sqrt else sqrt(v) + eps) + weight_decay * p
        r = clamp(norm(p) / norm(u), min_coeff, max_coeff), or 1 if either norm is 0
        p -= lr * sqrt(1 - beta2**t) / (1 - beta1**t) * r * u

    Args:
        eps_inside_sqrt: add `eps` before the root is taken, instead of afterwards.
        max_grad_norm: clip by the `grad_norms` given to step(), or without them by the global norm.
            0 turns clipping off.
        max_coeff: the largest value of r.
        min_coeff: the least value of r.
        amsgrad: must be False.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedLamb does not support the AMSGrad variant")
        options = {**PLAIN, **options, "bias_correction": bias_correction}
        options.update(max_coeff=max_coeff, min_coeff=min_coeff, eps_inside_sqrt=eps_inside_sqrt)
        super().__init__(
            params, lr, betas, eps, weight_decay, max_grad_norm=max_grad_norm, **options
        )

    @arguments_as_in(OF_STEPS)
    def step(  # type: ignore[override]
        self,
        closure: Callable[[], float] | None = None,
        grads: Any = None,
        output_params: Any = None,
        scale: float = 1.0,
        grad_norms: Any = None,
    ) -> float | None:
        """Takes a step. `grads`, `output_params` and `grad_norms` have a list for each group.

        Args:
            grads: gradients to use instead of `.grad`.
            output_params: tensors that get copies of the new weights.
            scale: the gradients are divided by this number.
            grad_norms: the norm by which to clip each parameter's gradient.
        """
        loss = evaluate(closure)
        params = [param for group in self.param_groups for param in group["params"]]
        outputs = self._for_each_param(output_params, "output_params")
        for param, output in zip(params, outputs, strict=True):
            if output is not None and output.shape != param.shape:
                raise ValueError(f"output_params has shape {output.shape} for one of {param.shape}")
        given = self._for_each_param(grads, "grads")
        gradients = [p.grad if g is None else g for p, g in zip(params, given, strict=True)]

        (core := core_of(self)).adopt_group_keys(Tables.of(self))
        limit = core.settings.max_grad_norm if grad_norms is not None else None
        if limit:
            gradients = self._clipped(gradients, grad_norms, limit, scale)
        by_id = dict(zip(map(id, params), gradients, strict=True))
        update(
            self,
            StepRequest(divisor=None if scale == 1 else scale, gradients=by_id, clips=not limit),
        )
        for param, grad, output in zip(params, gradients, outputs, strict=True):
            if grad is not None and output is not None:
                output.detach().copy_(param.detach())
        return loss

    def get_lamb_coeffs(self) -> list[float]:
        """The last step's r, of each parameter that had a gradient."""
        ratios = list(self.trust_ratios().values())
        return torch.stack(ratios).tolist() if ratios else []

    def _clipped(
        self, grads: list[Tensor | None], grad_norms: Any, limit: float, scale: float
    ) -> list[Tensor | None]:
        lists = [norms if isinstance(norms, list) else [norms] for norms in grad_norms]
        pairs = zip(grads, self._for_each_param(lists, "grad_norms"), strict=True)
        return [
            grad
            if grad is None
            else grad.to(torch.promote_types(grad.dtype, torch.float32))
            / max(1, (float(norm) / scale + 1e-6) / limit)
            for grad, norm in pairs
        ]

    def _for_each_param(self, given: Any, name: str) -> list[Any]:
        sizes = [len(group["params"]) for group in self.param_groups]
        if given is None:
            return [None] * sum(sizes)
        lists = list(given)
        lists = lists if lists and isinstance(lists[0], list) else [lists]
        if [len(each) for each in lists] != sizes:
            raise ValueError(f"{name} must have a list for each group, of lengths {sizes}")
        return [value for each in lists for value in each]
