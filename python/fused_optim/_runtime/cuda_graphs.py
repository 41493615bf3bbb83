"""Noticing that a CUDA graph is being captured."""

import functools

import torch


def is_running() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def allocates_on_replay() -> bool:
    """Whether a tensor made now will have no memory until the graph runs.

    So it is with torch's cudaMallocAsync allocator, which aborts the process if such a tensor
    outlives the capture and is freed before the first replay.
    """
    return torch.cuda.is_initialized() and has_async_allocator() and is_running()


@functools.cache
def has_async_allocator() -> bool:
    """The answer is kept, because torch's allocator cannot change once CUDA has started."""
    return torch.cuda.get_allocator_backend() in ("cudaMallocAsync", "hipMallocAsync")


def refuse(work: str) -> None:
    """Raises during a capture. It is for work that a graph would silently leave out."""
    if is_running():
        raise RuntimeError(f"a CUDA graph cannot capture {work}")
