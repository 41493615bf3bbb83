"""What the compiled module asks of other libraries: NVIDIA's paths, and torch's routines."""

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
    out: Tensor, left: Tensor, right: Tensor, addend: Tensor, alpha: float, beta: float
) -> None:
    """csrc/vendor/libraries.h's Product."""
    with torch.autocast(out.device.type, enabled=False):
        if alpha == 0:  # torch's 16-bit baddbmm would ignore beta, or return unwritten memory
            out.copy_(beta * addend.float())
        elif out.is_cpu and multiplies_in_float32():
            operands = addend.float(), left.float(), right.float()
            out.copy_(torch.baddbmm(*operands, alpha=alpha, beta=beta))
        else:
            torch.baddbmm(addend, left, right, alpha=alpha, beta=beta, out=out)


def add_to_diagonal(squares: Tensor, term: float) -> None:
    diagonals = squares.diagonal(dim1=1, dim2=2)
    diagonals.copy_(diagonals.float() + term)


def normal_source(gpu: int, seed: int) -> Callable[[Tensor], object]:
    """`gpu` is -1 for the CPU."""
    if gpu >= 0:
        generator = torch.Generator(torch.device("cuda", gpu)).manual_seed(seed)
    else:  # torch seeds its CPU generator with the low 32 bits alone
        generator = torch.Generator("cpu").manual_seed((seed ^ (seed >> 32) * 0x9E3779B1) % 2**32)
    return lambda memory: memory.normal_(generator=generator)
