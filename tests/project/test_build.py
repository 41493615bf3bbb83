"""What the compiled module depends on, and how the build chooses its platform and its GPUs."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import fused_optim
from harness import ROOT, python

CUDA_12 = "50;52;60;70;72;75;80;86;89;90"
CUDA_12_8 = f"{CUDA_12};87;100;101;120"
CUDA_13 = "75;80;86;87;88;89;90;100;110;103;120;121"
JETSONS = {72, 87, 101, 110}
GPUS = sorted({70, 75, 80, 86, 88, 89, 90, 100, 103, 120, 121, 130} | JETSONS)  # 130 is yet to come


@pytest.mark.compiler
def test_the_module_links_neither_torch_nor_a_cuda_library():
    listing = subprocess.check_output(["readelf", "-d", fused_optim._C.__file__], text=True)
    needed = re.findall(r"NEEDED.*\[(.*)\]", listing)
    assert "libgomp.so.1" in needed
    assert not [name for name in needed if re.search("torch|c10|cuda|cublas|nvrtc", name)]


def test_the_version_is_the_distributions():
    assert fused_optim.__version__ == version("fused-optim")


def test_importing_leaves_torchs_slow_modules_alone():
    script = """
import sys, torch
before = set(sys.modules)
import fused_optim
print(*(name for name in set(sys.modules) - before if name.startswith("torch")))
"""
    assert python("-c", script).stdout.split() == []


def test_a_torch_without_the_exchange_api_gets_one_message():
    script = "import torch; torch.Tensor.__dlpack_c_exchange_api__ = None; import fused_optim"
    assert "needs torch 2.10 or later" in python("-c", script, check=False).stderr


def cmake_result(tmp_path, call, **environment):
    includes = "".join(
        f'include("{ROOT}/cmake/{n}.cmake")\n' for n in ("Cuda", "Hip", "GpuPlatform")
    )
    script = tmp_path / "choose.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.24)\n{includes}{call}\nmessage("${{result}}")\n'
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run = subprocess.run(
        ["cmake", "-P", script], env={"PATH": path, **environment}, capture_output=True, text=True
    )
    return run.stderr.strip()


@pytest.mark.parametrize(
    ("local", "supported", "expected"),
    [
        ("", CUDA_12, "70;80-real;90"),
        ("", CUDA_13, "75;80-real;90-real;100-real;110-real;120"),
        ("90;86;90", CUDA_13, "86;90"),
        ("90", CUDA_13, "90"),
        ("120", CUDA_12, "70;80-real;90"),
    ],
)
def test_default_architectures(tmp_path, local, supported, expected):
    call = f'default_architectures(result "{local}" "{supported}")'
    assert cmake_result(tmp_path, call) == expected


def runs_on(gpu, entry):
    """PTX serves every later GPU. Code serves the rest of its major version, except for Jetsons."""
    number, _, kind = entry.partition("-")
    if kind != "real":
        return int(number) <= gpu
    is_related = int(number) // 10 == gpu // 10 and gpu not in JETSONS
    return int(number) == gpu or (int(number) < gpu and is_related)


@pytest.mark.parametrize(
    ("supported", "oldest"), [(None, 70), (CUDA_12, 70), (CUDA_12_8, 70), (CUDA_13, 75)]
)
def test_the_release_and_the_defaults_run_on_every_gpu(tmp_path, supported, oldest):
    if supported:
        chosen = cmake_result(tmp_path, f'default_architectures(result "" "{supported}")')
    else:
        chosen = (ROOT / "release/architectures").read_text().strip()
    served = [gpu for gpu in GPUS if any(runs_on(gpu, entry) for entry in chosen.split(";"))]
    assert served == GPUS[GPUS.index(oldest) :]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"TORCH_CUDA_ARCH_LIST": "8.0 9.0a;12.0+PTX"}, "^80-real;90a-real;120$"),
        ({"TORCH_CUDA_ARCH_LIST": "Ampere"}, "^80-real;86$"),
        ({"TORCH_CUDA_ARCH_LIST": "6.1 7.5"}, r"Leaving out 6\.1(.|\n)*\n75-real$"),
        ({"TORCH_CUDA_ARCH_LIST": "sm90"}, "has 'sm90'"),
        ({"TORCH_CUDA_ARCH_LIST": "8.0", "CMAKE_CUDA_ARCHITECTURES": "89"}, "^89$"),
    ],
)
def test_requested_architectures(tmp_path, environment, expected):
    chosen = cmake_result(tmp_path, "choose_architectures(result nvcc)", **environment)
    assert re.search(expected, chosen)


@pytest.mark.parametrize(
    ("cuda", "hip", "tools", "expected"),
    [
        ("AUTO", "AUTO", "nvcc rocm", "^cuda$"),
        ("AUTO", "auto", "OFF rocm", "^hip$"),
        ("AUTO", "AUTO", "OFF OFF", "^$"),
        ("AUTO", "ON", "nvcc OFF", "^hip$"),
        ("OFF", "ON", "nvcc rocm", "^hip$"),
        ("on", "AUTO", "OFF rocm", "^cuda$"),
        ("AUTO", "OFF", "OFF rocm", "^$"),
        ("OFF", "AUTO", "nvcc rocm", "^$"),
        ("ON", "1", "nvcc rocm", "both ON"),
    ],
)
def test_the_platform(tmp_path, cuda, hip, tools, expected):
    chosen = cmake_result(tmp_path, f"choose_platform(result {cuda} {hip} {tools})")
    assert re.search(expected, chosen)


def test_a_rocm_that_cannot_build_is_not_found(tmp_path):
    def found():
        return cmake_result(tmp_path, "find_rocm(result clang)", ROCM_PATH=str(tmp_path))

    for file in ("lib/libamdhip64.so", "llvm/bin/clang++", "include/hip/hip_runtime.h"):
        assert found() == ""
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch(0o755)
    assert found() == str(tmp_path)


@pytest.mark.parametrize(
    ("wanted", "local", "expected"),
    [
        ("", "", "^gfx90a;gfx942;gfx1100$"),
        ("", "gfx942 gfx942", "^gfx942$"),
        ("GFX90a, gfx1100;gfx942:xnack-", "gfx942", "^gfx90a;gfx1100;gfx942:xnack-$"),
        ("MI300X", "", "'mi300x' is no AMD architecture"),
    ],
)
def test_amd_architectures(tmp_path, wanted, local, expected):
    (lister := tmp_path / "amdgpu-arch").write_text(f"#!/bin/sh\nprintf '%s\\n' {local}\n")
    lister.chmod(0o755)
    call = f"choose_hip_architectures(result {tmp_path}/clang++)"
    assert re.search(expected, cmake_result(tmp_path, call, PYTORCH_ROCM_ARCH=wanted))
