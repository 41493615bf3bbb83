"""NVRTC or hiprtc for a GPU, and the host's C++ compiler for the CPU."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Protocol

import torch

from .. import _C
from .._runtime import machine


class Compiler(Protocol):
    target: str
    entry_points: str  # the header that has them
    needs: str
    options: list[str]

    def version(self) -> str:
        """Raises RuntimeError, saying what to install, if there is no such compiler."""

    def compile(self, source: str) -> bytes: ...


def for_gpu(gpu: int) -> Compiler:
    return (Hiprtc if _C.GPU_PLATFORM == "HIP" else Nvrtc)(machine.architecture(gpu))


class Nvrtc:
    entry_points = "gpu/traced.cuh"
    needs = "NVRTC"

    def __init__(self, target: str) -> None:
        """`target` is "sm_90" for compute capability 9.0."""
        self.target = target
        # The arithmetic of cmake/Cuda.cmake.
        exact = ["--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=true"]
        self.options = ["--std=c++17", "--device-as-default-execution-space", *exact]
        if _C.GPU_IS_PORTABLE:
            self.options.append("-DFO_PORTABLE")

    def version(self) -> str:
        return "NVRTC {}.{}".format(*_C.gpu_compiler_version())

    def compile(self, source: str) -> bytes:
        """A cubin, or PTX for the driver to finish if the GPU is newer than NVRTC."""
        own, *known = (int(each[3:]) for each in (self.target, *_C.gpu_compiler_targets()))
        if own < min(known):
            raise RuntimeError(f"{self.version()} is too new for {self.target}: use CUDA 12's")
        nearest = max(each for each in known if each <= own)
        architecture = self.target if own == nearest else f"compute_{nearest}"
        options = [*self.options, f"--gpu-architecture={architecture}"]
        # NVRTC's own cache can answer with code that was compiled under another --prec-div.
        if _C.gpu_compiler_version() >= (12, 9):
            options.append("--no-cache")
        return _C.compile_for_gpu(source, options)


class Hiprtc:
    entry_points = "gpu/traced.cuh"
    needs = "hiprtc"

    def __init__(self, target: str) -> None:
        """`target` is a name such as "gfx942"."""
        self.target = target
        # The arithmetic of cmake/Hip.cmake.
        exact = [
            "-ffp-contract=off",
            "-fhip-fp32-correctly-rounded-divide-sqrt",
            "-fgpu-flush-denormals-to-zero",
        ]
        self.options = ["-std=c++17", "-O3", "-DFO_PORTABLE", *exact]

    def version(self) -> str:
        # hiprtc reports one version for many releases of ROCm.
        return "hiprtc {}.{} of HIP {}".format(*_C.gpu_compiler_version(), torch.version.hip)

    def compile(self, source: str) -> bytes:
        if self.target not in _C.gpu_compiler_targets():  # hiprtc would crash on one too new for it
            raise RuntimeError(
                f"this build is for {_C.GPU_ARCHITECTURES}: rebuild it with {self.target} in "
                "PYTORCH_ROCM_ARCH"
            )
        return _C.compile_for_gpu(source, [*self.options, f"--offload-arch={self.target}"])


class HostCompiler:
    entry_points = "cpu/traced.h"
    needs = "a C++17 compiler"

    def __init__(self) -> None:
        # A home directory may be shared between machines of several kinds.
        self.target = "-".join([platform.machine(), _C.active_isa(), *platform.libc_ver()])
        library = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"]
        # The arithmetic of CMakeLists.txt.
        self.options = [*library, "-ffp-contract=off", "-fno-math-errno", *_C.isa_flags().split()]

    def version(self) -> str:
        return self._run("--version")

    def compile(self, source: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="fused-optim-") as folder:
            for name, text in {**_C.headers(), "rule.cpp": source}.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_text(text, encoding="utf-8")
            library = Path(folder, "rule.so")
            self._run(*self.options, f"-I{folder}", f"{folder}/rule.cpp", "-o", str(library))
            return library.read_bytes()

    def _run(self, *arguments: str) -> str:
        chosen = shlex.split(os.environ.get("CXX", ""))
        commands = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
        command = next((each for each in commands if shutil.which(each[0])), None)
        if command is None:
            tried = ", ".join(each[0] for each in commands)
            raise RuntimeError(f"found no C++ compiler ({tried}): install g++, or set CXX")
        result = subprocess.run(
            [*command, *arguments], capture_output=True, text=True, errors="replace"
        )
        if result.returncode != 0:
            raise RuntimeError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
        return result.stdout
