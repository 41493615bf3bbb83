"""Noticing that a CUDA graph is being captured."""

import torch


def is_running() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse(work: str) -> None:
    """For work that a CUDA graph would silently leave out."""
    if is_running():
        raise RuntimeError(f"a CUDA graph cannot capture {work}")
