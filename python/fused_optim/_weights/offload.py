"""The public function."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch.nn import Module

from .._options import sizes
from .._runtime import interrupts, torch_internals
from .._tensors import layouts
from . import modules
from .blocks import Choice, chosen
from .streamer import Streamer
from .survey import Survey

_Model = TypeVar("_Model", bound=Module)


def offload_weights(
    model: _Model,
    device: torch.device | str | int = "cuda",
    blocks: Choice | Iterable[Choice] | None = None,
    gpu_bytes: float | str | None = 0,
    activations: bool = True,
) -> _Model:
    """Keeps a model's weights in host memory. Each block visits `device` while it computes.

    Call it before you make the optimizer or the Trainer. The parameters and their gradients are
    then CPU tensors, and the training loop does not change. The model is changed in place.

    Args:
        model: any module, on the CPU or on a GPU.
        device: where it computes. Its buffers move there.
        blocks: the modules that travel as units, or their classes or names. By default they are the
            members of every repeated stack. Any other module's own weights travel by themselves.
        gpu_bytes: the first blocks that fit in this size also stay on the device. None is no limit.
        activations: whether the blocks' inputs that backward needs wait on the host too. With
            activation checkpointing, those are nearly all that backward needs.

    >>> model = offload_weights(torch.nn.Linear(4, 2), device="cpu")
    >>> model(torch.ones(3, 4)).sum().backward()
    >>> model.bias.grad
    tensor([3., 3.])
    """
    if not isinstance(model, Module):
        raise TypeError(f"offload_weights takes an nn.Module, not a {type(model).__name__}")
    if activations not in (False, True):
        raise TypeError(f"activations must be True or False, not {activations!r}")
    budget, whole = sizes.bytes_in(gpu_bytes, "gpu_bytes"), set(chosen(model, blocks))
    streamer = Streamer(Survey(model, whole, _indexed(device)), budget, bool(activations))
    torch_internals.make_scalers_wait_for_their_copies()
    with interrupts.deferred():
        modules.install(streamer)
    return model


def _indexed(given: torch.device | str | int) -> torch.device:
    device = torch.device(given.strip().lower() if isinstance(given, str) else given)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type not in layouts.NATIVE_DEVICES or not torch.cuda.is_available():
        raise ValueError(f"offload_weights cannot compute on {device}, which is no available GPU")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"offload_weights cannot compute on {device}: there are {count} GPUs")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )
