"""NVRTC for a GPU, and the host's C++ compiler for the CPU."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Protocol

from .. import _C


class Compiler(Protocol):
    target: str
    entry_points: str  # the header that has them
    needs: str
    options: list[str]

    def version(self) -> str:
        """Raises RuntimeError, saying what to install, if there is no such compiler."""

    def compile(self, source: str) -> bytes: ...


class Nvrtc:
    entry_points = "cuda/traced.cuh"
    needs = "NVRTC"

    def __init__(self, capability: int) -> None:
        """`capability` is 90 for compute capability 9.0."""
        self._capability = capability
        self.target = f"sm_{capability}"
        # The arithmetic of cmake/CudaKernels.cmake.
        exact = ["--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=true"]
        self.options = ["--std=c++17", "--device-as-default-execution-space", *exact]

    def version(self) -> str:
        return "NVRTC {}.{}".format(*_C.nvrtc_version())

    def compile(self, source: str) -> bytes:
        """A cubin, or PTX for the driver to finish if the GPU is newer than NVRTC."""
        known = [each for each in _C.nvrtc_architectures() if each <= self._capability]
        if not known:
            raise RuntimeError(f"{self.version()} is too new for {self.target}: use CUDA 12's")
        architecture = self.target if self._capability in known else f"compute_{max(known)}"
        return _C.compile_for_gpu(source, [*self.options, f"--gpu-architecture={architecture}"])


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
                Path(folder, name).parent.mkdir(exist_ok=True)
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
