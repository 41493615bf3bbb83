"""Reading a Trainer's saved optimizer without putting all of it on the GPU."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ... import distributed
from ..._optimizers.base import FusedOptimizer

# What the Trainer saves: without FSDP, as FSDP's full state dict, and as its sharded one.
_SAVED = ("optimizer.pt", "optimizer.bin", "optimizer_0")
_ON_HOST: dict[str, Any] = {"map_location": "cpu", "mmap": True}


def load(optimizer: FusedOptimizer, model: Any, folder: str | os.PathLike[str]) -> bool:
    """False if the folder has no optimizer."""
    found = next(filter(Path.exists, (Path(folder, name) for name in _SAVED)), None)
    if found and found.is_dir():
        distributed.load_optimizer(model, optimizer, found)
    elif found:
        optimizer.load_state_dict(torch.load(found, weights_only=True, **_ON_HOST))
    return found is not None


@contextlib.contextmanager
def reading_on_the_host(optimizer: FusedOptimizer) -> Iterator[None]:
    """Inside, the Trainer and any subclass decide what is loaded, and we decide how."""
    before = torch.load

    def read(file: Any, *args: Any, **kwargs: Any) -> Any:
        is_state = isinstance(file, str | os.PathLike) and Path(file).name in _SAVED
        return before(file, *args, **kwargs | (_ON_HOST if is_state and not args else {}))

    def load_sharded(_: Any, __: Any, ___: Any, model: Any, folder: str, **____: Any) -> None:
        """accelerate's function could not convert the folder of another format."""
        if not load(optimizer, model, folder):
            raise FileNotFoundError(f"{folder} has none of {', '.join(_SAVED)}")

    with (
        mock.patch("torch.load", read),
        mock.patch("transformers.trainer.load_fsdp_optimizer", load_sharded),
    ):
        yield
