"""What the compiled module depends on, and how the build chooses GPU architectures."""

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
CUDA_13 = "75;80;86;89;90;100;110;103;120;121"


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


def architectures(tmp_path, call, **environment):
    script = tmp_path / "choose.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{ROOT}/cmake/CudaArchitectures.cmake")\n'
        f'{call}\nmessage("${{result}}")\n'
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run = subprocess.run(
        ["cmake", "-P", script], env={"PATH": path, **environment}, capture_output=True, text=True
    )
    return run.stderr.strip()


@pytest.mark.parametrize(
    ("local", "supported", "expected"),
    [
        ("", CUDA_12, "70-real;80-real;90"),
        ("", CUDA_13, "75-real;80-real;90-real;100-real;110-real;120"),
        ("90;86;90", CUDA_13, "86-real;90"),
        ("120", CUDA_12, "70-real;80-real;90"),
    ],
)
def test_default_architectures(tmp_path, local, supported, expected):
    call = f'default_architectures(result "{local}" "{supported}")'
    assert architectures(tmp_path, call) == expected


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
    chosen = architectures(tmp_path, "choose_architectures(result nvcc)", **environment)
    assert re.search(expected, chosen)
