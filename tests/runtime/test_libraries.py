"""NVIDIA's libraries, which are opened at run time."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from cuda import pathfinder

from fused_optim import _C
from fused_optim._runtime import libraries
from harness import ROOT, python

# Ours and theirs agree if they pass each value in the same kind of register.
CHECK = """
#include <type_traits>
#include "vendor/nvidia/declarations.h"
template <class A, class B> constexpr bool alike = sizeof(A) == sizeof(B) &&
    std::is_pointer_v<A> == std::is_pointer_v<B> &&
    std::is_floating_point_v<A> == std::is_floating_point_v<B>;
template <class R, class... P, class S, class... Q>
constexpr bool agree(R (*)(P...), S (*)(Q...)) { return alike<R, S> && (alike<P, Q> && ...); }
#define FUNCTION(name, result, ...) \\
  static_assert(agree(static_cast<result (*)(__VA_ARGS__)>(nullptr), decltype(&name){}), #name);
#define CONSTANT(name, theirs, value) static_assert(theirs == value, #name);
"""


def include_folders():
    """The toolkit's, and those of NVIDIA's wheels."""
    plan = subprocess.getoutput("nvcc --dryrun -c nothing.cu")
    wheels = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/include"))
    return [*map(Path, re.findall(r'INCLUDES="-I([^"]+)"', plan)), *wheels]


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("header", "checks"),
    [
        ("cuda.h", "FO_DRIVER_FUNCTIONS(FUNCTION) FO_DRIVER_CONSTANTS(CONSTANT)"),
        ("nvrtc.h", "FO_NVRTC_FUNCTIONS(FUNCTION)"),
        ("cublasLt.h", "FO_CUBLAS_FUNCTIONS(FUNCTION) FO_CUBLAS_CONSTANTS(CONSTANT)"),
        ("curand.h", "FO_CURAND_FUNCTIONS(FUNCTION) FO_CURAND_CONSTANTS(CONSTANT)"),
    ],
)
def test_our_declarations_agree_with_the_real_headers(header, checks):
    folders = include_folders()
    if not shutil.which("nvcc") or not any((folder / header).exists() for folder in folders):
        pytest.skip(f"needs the CUDA toolkit and {header}")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-", f"-I{ROOT / 'csrc'}"]
    result = subprocess.run(
        [*command, *(f"-I{folder}" for folder in folders)],
        input=f"#include <{header}>\n{CHECK}\n{checks}\n",
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("name", "package"), [("cublasLt", "cublas"), ("curand", "curand"), ("nvrtc", "cuda-nvrtc")]
)
def test_a_missing_library_names_its_package(name, package, monkeypatch):
    def missing(_):
        raise pathfinder.DynamicLibNotFoundError

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    with pytest.raises(RuntimeError, match=f"pip install nvidia-{package}"):
        libraries.locate(name)


@pytest.mark.compiler
@pytest.mark.skipif(_C.GPU_PLATFORM != "CUDA", reason="needs the CUDA kernels")
@pytest.mark.parametrize(
    ("version", "lacking", "advice"),
    [
        (11000, None, "update the NVIDIA driver"),
        (12000, None, "update the NVIDIA driver to release 530"),
        (11000, "cuLaunchKernel", "needs an NVIDIA driver for CUDA 12.1 or later"),
    ],
)
def test_an_old_driver_is_named_as_the_cause(version, lacking, advice, tmp_path):
    """The stand-in has only the functions that we look up, and says which CUDA it is for."""
    names = re.findall(r"F\((cu[A-Z]\w+)", (ROOT / "csrc/vendor/nvidia/declarations.h").read_text())
    functions = [f"int {name}() {{ return 0; }}" for name in names if name != lacking]
    functions.append(f"int cuDriverGetVersion(int* out) {{ *out = {version}; return 0; }}")
    driver = tmp_path / "libcuda.so.1"
    command = ["c++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", driver]
    subprocess.run(command, input="\n".join(functions), text=True, check=True)
    script = "from fused_optim import _C; _C.HostBuffer(4096, -1).pin(0)"
    result = python("-c", script, check=False, LD_LIBRARY_PATH=str(tmp_path))
    assert advice in result.stderr


@pytest.mark.cuda
def test_a_gpu_with_no_code_is_told_how_to_rebuild():
    """With both variables set, the driver may use neither a build's machine code nor its PTX."""
    script = """
import torch
from fused_optim import ops
from fused_optim._runtime import admission
admission.CHECKS["built_in_kernels"] = lambda _: ""  # a portable build's would need torch's kernels
ops.l2norm([torch.ones(4).cuda()])
"""
    result = python("-c", script, check=False, CUDA_FORCE_PTX_JIT="1", CUDA_DISABLE_PTX_JIT="1")
    assert "rebuild with this GPU in TORCH_CUDA_ARCH_LIST" in result.stderr


@pytest.mark.cuda
@pytest.mark.compiler
@pytest.mark.vendor_libraries
def test_a_product_that_cublas_cannot_do_is_refused_before_any_write(tmp_path):
    """The stand-in finds no algorithm, and leaves all else to the real library."""
    real = Path(libraries.locate("cublasLt"))
    source = "int cublasLtMatmulAlgoGetHeuristic() { return 0; }"
    link = ["-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}"]
    command = ["c++", "-shared", "-fPIC", *link, "-xc", "-", "-o", tmp_path / "lib.so"]
    subprocess.run(command, input=source, text=True, check=True)
    script = """
import sys, torch, fused_optim
from fused_optim._runtime import libraries
libraries.locate = lambda _: sys.argv[1]
bias, matrix = params = torch.ones(4).cuda(), torch.ones(4, 4).cuda()
bias.grad, matrix.grad = bias.clone(), matrix.clone()
optimizer = fused_optim.FusedMuon([{"params": [bias], "use_muon": False}, {"params": [matrix]}])
for _ in range(2):
    try:
        optimizer.step()
    except RuntimeError as error:
        print("use_muon=False" in str(error), bool(bias.eq(1).all()), len(optimizer.state))
"""
    assert python("-c", script, tmp_path / "lib.so").stdout.split() == ["True", "True", "0"] * 2
