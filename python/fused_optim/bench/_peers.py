"""The other libraries' ways to do what a case does. Imports fail for those not installed."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._data import grads_of


def deepspeed_adamw(params: list[Any], on_gpu: bool, **options: Any) -> torch.optim.Optimizer:
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    optimizer: torch.optim.Optimizer
    optimizer = (FusedAdam if on_gpu else DeepSpeedCPUAdam)(params, **options)
    return optimizer


def _refuse_many_shapes(params: list[Tensor]) -> None:
    """For peers that compile kernels at run time, which on thousands of shapes takes minutes."""
    if (count := len({param.shape for param in params})) > 100:
        raise RuntimeError(f"left out for the time that it takes to start on {count} shapes")


def _refuse_slow_compiling(params: list[Tensor]) -> None:
    """For peers that compile the whole list, which takes about a minute for 150 tensors."""
    if len(params) > 200:
        raise RuntimeError(f"left out for the time that it takes to compile {len(params)} tensors")


def flashoptim_adamw(params: list[Any], **options: Any) -> torch.optim.Optimizer:
    from flashoptim import FlashAdamW

    _refuse_many_shapes(params)
    optimizer: torch.optim.Optimizer = FlashAdamW(params, **options)
    return optimizer


def compiled_adamw(params: list[Any], **options: Any) -> Callable[[], object]:
    """torch.compile traces the foreach form, and fuses it."""
    _refuse_slow_compiling(params)
    return torch.compile(torch.optim.AdamW(params, foreach=True, **options).step)


def heavyball_adamw(params: list[Any], **options: Any) -> torch.optim.Optimizer:
    from heavyball import AdamW

    _refuse_slow_compiling(params)
    optimizer: torch.optim.Optimizer = AdamW(
        params, betas=(0.9, 0.999), consume_grad=False, **options
    )
    return optimizer


def torch_adamw_with_bfloat16_moments(params: list[Any], **options: Any) -> torch.optim.Optimizer:
    """It takes them beside float32 weights, if they are there before the first step."""
    if not params[0].is_cuda:
        raise RuntimeError("only its CUDA kernel takes moments of another dtype")
    optimizer = torch.optim.AdamW(params, fused=True, **options)
    for param in params:
        moments = {
            key: torch.zeros_like(param, dtype=torch.bfloat16) for key in ("exp_avg", "exp_avg_sq")
        }
        optimizer.state[param] = {"step": param.new_zeros(()), **moments}
    return optimizer


def torchao_adamw(bits: int, params: list[Any], **options: Any) -> torch.optim.Optimizer:
    """It has no master weights, so it moves fewer bytes than those it is timed beside."""
    _refuse_many_shapes(params)
    return published(f"torchao.optim:AdamW{bits}bit", params, **options)


def bitsandbytes_adamw_8bit(params: list[Any], **options: Any) -> torch.optim.Optimizer:
    """It has no master weights either."""
    from bitsandbytes.optim import AdamW8bit

    optimizer: torch.optim.Optimizer = AdamW8bit(params, **options)
    return optimizer


def timm_cautious_adamw(params: list[Any], **options: Any) -> torch.optim.Optimizer:
    from timm.optim import AdamWLegacy

    optimizer: torch.optim.Optimizer = AdamWLegacy(params, caution=True, foreach=True, **options)
    return optimizer


def optimi_stable_adamw(params: list[Any], **options: Any) -> torch.optim.Optimizer:
    """On a GPU it chooses its Triton kernels."""
    from optimi import StableAdamW

    _refuse_many_shapes(params)
    optimizer: torch.optim.Optimizer = StableAdamW(params, **options)
    return optimizer


def published(path: str, params: list[Any], **options: Any) -> torch.optim.Optimizer:
    """The class with that import path, in training mode if it has modes."""
    optimizer: torch.optim.Optimizer = pkgutil.resolve_name(path)(params, **options)
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def gram_muon(params: list[Any], **options: Any) -> torch.optim.Optimizer:
    """With quack's kernels, and with torch's coefficients and gain so that it passes the check."""
    from gram_newton_schulz import Muon

    optimizer: torch.optim.Optimizer = Muon(
        params,
        adjust_lr=lambda lr, shape: lr * max(1, shape[-2] / shape[-1]) ** 0.5,
        ns_coefficients=[(3.4445, -4.775, 2.0315)] * 5,
        ns_use_kernels=True,
        gram_newton_schulz_restart_iterations=[2],
        **options,
    )
    return optimizer


def torch_adamw_on_copies(params: list[Tensor], **options: Any) -> Callable[[], None]:
    """Master weights as trainers keep them: float32 copies of the weights and the gradients."""
    weights, grads = [param.detach() for param in params], grads_of(params)
    masters = [weight.float() for weight in weights]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer, master_grads = torch.optim.AdamW(masters, fused=True, **options), grads_of(masters)

    def step() -> None:
        torch._foreach_copy_(master_grads, grads)
        optimizer.step()
        torch._foreach_copy_(weights, masters)

    return step


def apex_optimizer(name: str, params: list[Any], **options: Any) -> torch.optim.Optimizer:
    import apex.optimizers

    optimizer: torch.optim.Optimizer = getattr(apex.optimizers, name)(params, **options)
    return optimizer


def apex_op(name: str, lists: list[list[Tensor]], argument: object) -> Callable[[], Any]:
    import amp_C

    op, flag = getattr(amp_C, name), torch.zeros(1, dtype=torch.int32, device=lists[0][0].device)
    return lambda: op(65536, flag, lists, argument)


def torch_lamb(params: list[Tensor], lr: float, weight_decay: float) -> Callable[[], None]:
    """torch has no LAMB, so this is one in its multi-tensor ops, with FusedLAMB's defaults."""
    weights, grads = [param.detach() for param in params], grads_of(params)
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    count = 0

    def step() -> None:
        nonlocal count
        count += 1
        factor = (1 / (torch.nn.utils.get_total_norm(grads) + 1e-6)).clamp(max=1)
        clipped = torch._foreach_mul(grads, factor)
        torch._foreach_lerp_(means, clipped, 0.1)
        torch._foreach_mul_(squares, 0.999)
        torch._foreach_addcmul_(squares, clipped, clipped, 0.001)
        del clipped
        roots = torch._foreach_div(squares, 1 - 0.999**count)
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, 1e-6)
        changes = torch._foreach_mul(weights, weight_decay)
        torch._foreach_addcdiv_(changes, means, roots, 1 / (1 - 0.9**count))
        ratios = torch._foreach_div(torch._foreach_norm(weights), torch._foreach_norm(changes))
        torch._foreach_addcmul_(weights, changes, ratios, -lr)

    return step
