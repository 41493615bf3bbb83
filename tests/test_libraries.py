"""NVIDIA's libraries, which are opened at run time."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from cuda import pathfinder

from fused_optim import _libraries
from harness import ROOT

# Ours and theirs agree if they pass each value in the same kind of register.
CHECK = """
#include <type_traits>
#include "cuda/declarations.h"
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
        ("cuda.h", "FO_DRIVER_FUNCTIONS(FUNCTION)"),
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
        _libraries.locate(name)
