"""What the compiled module asks of other libraries: NVIDIA's paths, and torch's CPU routines."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

# By cuda-pathfinder's name: what needs it, and the package that has it.
_PACKAGES = {
    "cublasLt": ("FusedMuon on a GPU needs cuBLAS", "nvidia-cublas"),
    "curand": ("add_noise_ on a GPU needs cuRAND", "nvidia-curand"),
    "nvrtc": ("a rule on a GPU needs NVRTC", "nvidia-cuda-nvrtc"),
}

# Memory, whether it is float16 and not bfloat16, shape, elements from one matrix to the next, and
# whether to transpose them.
_Stack = tuple[memoryview, bool, tuple[int, int, int], int, bool]


def locate(name: str) -> str:
    """Prefers the copy that torch has loaded."""
    from cuda import pathfinder

    try:
        path = Path(pathfinder.load_nvidia_dynamic_lib(name).abs_path or "")
    except pathfinder.DynamicLibNotFoundError as error:
        need, package = _PACKAGES[name]
        suffix = "-cu12" if (torch.version.cuda or "").startswith("12.") else ""
        raise RuntimeError(f"{need}, which was not found: pip install {package}{suffix}") from error
    if name == "nvrtc":  # it opens these by name, and a wheel's folder is on no search path
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
    return str(path)


def multiplies_in_float32() -> bool:
    """Without the CPU's own instructions for bfloat16, torch's 16-bit products are far slower."""
    return not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def multiply(
    out: _Stack, left: _Stack, right: _Stack, addend: _Stack, alpha: float, beta: float
) -> None:
    """csrc/backend/libraries.h's Product."""
    operands = [_matrices(*stack) for stack in (addend, left, right)]
    if multiplies_in_float32():
        operands = [operand.float() for operand in operands]
    if alpha == 0:  # torch's 16-bit baddbmm would ignore beta, or return unwritten memory
        _matrices(*out).copy_(beta * operands[0])
        return
    with torch.autocast("cpu", enabled=False):
        _matrices(*out).copy_(torch.baddbmm(*operands, alpha=alpha, beta=beta))


def add_to_diagonal(squares: _Stack, term: float) -> None:
    diagonals = _matrices(*squares).diagonal(dim1=1, dim2=2)
    diagonals.copy_(diagonals.float() + term)


def _matrices(
    memory: memoryview, is_float16: bool, shape: tuple[int, int, int], stride: int, transposed: bool
) -> Tensor:
    flat = torch.frombuffer(memory, dtype=torch.float16 if is_float16 else torch.bfloat16)
    matrices = flat.as_strided(shape, (stride, shape[2], 1))
    return matrices.mT if transposed else matrices


def normal_source(seed: int) -> Callable[[memoryview], object]:
    # torch seeds its CPU generator with the low 32 bits alone.
    generator = torch.Generator("cpu").manual_seed((seed ^ (seed >> 32) * 0x9E3779B1) % 2**32)
    return lambda memory: torch.frombuffer(memory, dtype=torch.float32).normal_(generator=generator)
