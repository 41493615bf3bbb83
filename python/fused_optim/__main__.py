"""Says what was built and what is in use, and checks the steps of each device."""

import argparse
import sys

import torch

from . import _C, FusedAdamW, __version__, _self_check
from . import device as accelerator
from ._runtime import admission, machine


def _check_step(device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(4, 100_003, generator=generator)
    ours, theirs = start.to(device, copy=True), start.double()
    for weights, optimizer in ((ours, FusedAdamW([ours])), (theirs, torch.optim.AdamW([theirs]))):
        for grad in grads:
            weights.grad = grad.to(weights)
            optimizer.step()
    error = float((ours.cpu() - theirs).abs().max())
    if not error < 2e-6:
        raise RuntimeError(f"the weights differ from torch.optim.AdamW's by {error:.1e}")


def _compare_with_cpu(device: torch.device) -> None:
    if _C.GPU_IS_PORTABLE:  # the first step on the GPU has checked the built-in kernels
        admission.admit(device.index, "compiled_rules")
    elif difference := _self_check.built_in_kernels(device):
        raise RuntimeError(difference)


def main() -> None:
    argparse.ArgumentParser(prog="python -m fused_optim", description=__doc__).parse_args()
    print(f"fused-optim {__version__}, torch {torch.__version__}")
    print(f"CPU kernels:  {' '.join(_C.built_isas())}")
    built = f"{_C.GPU_PLATFORM} {_C.GPU_VERSION} for {_C.GPU_ARCHITECTURES}"
    print(f"{_C.GPU_PLATFORM or 'CUDA'} kernels: {built if _C.GPU_PLATFORM else 'not built'}")
    print(f"Accelerator:  {accelerator.get_device_name()}, with {accelerator.get_nccl_backend()}")

    gpus = range(torch.cuda.device_count() if accelerator.is_cuda_available else 0)
    failures = []
    for device in (torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)):
        try:
            _check_step(device)
            if device.type == "cuda":
                _compare_with_cpu(device)
            print(f"{device}: {machine.describe(device)}: step ok")
        except Exception as error:
            failures.append(f"{device}: step FAILED: {error}")
    if not gpus:
        has_gpu_code = torch.version.cuda or torch.version.hip
        print("cuda: " + ("torch sees no GPU" if has_gpu_code else "this torch has no CUDA"))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
