"""What can be tested of the HIP build without an AMD GPU. `make hip` builds it, and runs these."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import rules
from fused_optim import _C, _self_check
from fused_optim._jit import kernels
from fused_optim._jit.compilers import Hiprtc
from harness import ROOT, python

pytestmark = pytest.mark.hip
ROCM = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
TARGET = _C.GPU_ARCHITECTURES.partition(" ")[0]
AMDGPU_MACHINE = 224


def code_objects(image):
    """The ELF files for AMD's GPUs that are inside some bytes, each with whatever follows it."""
    starts = (match.start() for match in re.finditer(b"\x7fELF", image))
    return [image[start:] for start in starts if image[start + 18] == AMDGPU_MACHINE]


def kernels_in(code, folder):
    """Each kernel's numbers, from the notes that the compiler leaves for the runtime."""
    (file := folder / "code").write_bytes(code)
    reader = next(ROCM.glob("**/llvm-readelf"))
    notes = subprocess.check_output([reader, "--notes", file], text=True)
    assert f"amdgcn-amd-amdhsa--{TARGET}" in notes
    entries = re.split(r"^  - ", notes.partition("amdhsa.target")[0], flags=re.MULTILINE)[1:]
    return [dict(re.findall(r"^    \.(\w+): +(\S+)$", entry, re.MULTILINE)) for entry in entries]


def test_it_reports_itself_and_steps_on_the_cpu():
    report = python("-m", "fused_optim").stdout
    assert re.search(r"HIP kernels: HIP \d+\.\d+ for gfx", report)
    assert _C.GPU_IS_PORTABLE
    assert _self_check.built_in_kernels(torch.device("cpu")) == ""


def test_it_links_hips_runtime_and_torchs_openmp_and_has_every_symbol():
    listing = subprocess.check_output(["readelf", "-d", _C.__file__], text=True)
    needed = " ".join(re.findall(r"NEEDED.*\[(.*)\]", listing))
    assert re.search("libgomp.so.1.*libamdhip64|libamdhip64.*libgomp.so.1", needed)
    assert not re.search("torch|cuda|libomp|hiprtc", needed)
    ctypes.CDLL(_C.__file__, os.RTLD_NOW)


def test_every_built_in_kernel_keeps_to_amds_limit_on_arguments(tmp_path):
    codes = code_objects(Path(_C.__file__).read_bytes())
    found = [kernel for code in codes for kernel in kernels_in(code, tmp_path)]
    assert len(found) > 150
    # No thread makes its own copy of a table.
    assert max(int(kernel["private_segment_fixed_size"]) for kernel in found) < 3000
    assert 3000 < max(int(kernel["kernarg_segment_size"]) for kernel in found) <= 4096


@pytest.mark.parametrize("variant", [0, 7, 11])
def test_hiprtc_compiles_a_rule_with_reductions(variant, tmp_path):
    def function(p, g, m, factor):
        direction = (g / g.norm(dim=-1, keepdim=True)).tanh() * g.abs() ** factor
        return p - factor * direction, m + g.amax(-2, keepdim=True) / p.sum()

    code = rules.source_of(0.3, function)
    found = kernels_in(kernels.image_of("Test", code, variant, Hiprtc(TARGET)), tmp_path)
    passes = {f"fo_pass{at}" for at in range(code.passes)}
    assert code.passes > 1
    assert {kernel["name"] for kernel in found} == {"fo_prepare", *passes}
    assert max(int(kernel["kernarg_segment_size"]) for kernel in found) <= 4096


def test_hiprtc_fuses_no_product_unasked_and_flushes_denormals(tmp_path):
    source = 'extern "C" __global__ void kernel(float* x) { x[0] = x[1] * x[2] + x[3]; }'
    (file := tmp_path / "code").write_bytes(Hiprtc(TARGET).compile(source))
    dump = [next(ROCM.glob("**/llvm-objdump")), "-D", "-j.text", "-j.rodata", file]
    listing = subprocess.check_output(dump, text=True)
    assert "v_mul_f32" in listing
    assert not re.search("v_(fma|mad|mac)", listing)
    assert ".amdhsa_float_denorm_mode_32 0" in listing


def test_hiprtcs_log_is_in_the_error_and_another_target_is_refused():
    with pytest.raises(RuntimeError, match="no_such_name"):
        Hiprtc(TARGET).compile("int x = no_such_name;")
    with pytest.raises(RuntimeError, match="rebuild it with gfx9999 in PYTORCH_ROCM_ARCH"):
        Hiprtc("gfx9999").compile("")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_the_runtimes_reason_is_given():
    with pytest.raises(RuntimeError, match="could not select the GPU: no ROCm-capable device"):
        _C.HostBuffer(4096, -1).pin(0)


def test_a_second_runtime_is_refused(tmp_path):
    """As when torch has brought one of another major release."""
    other = shutil.copy(ROCM / "lib/libamdhip64.so", tmp_path)
    script = f"""
import ctypes
from fused_optim import _C
ctypes.CDLL({other!r})
_C.HostBuffer(4096, -1).pin(0)
"""
    assert "different HIP runtimes" in python("-c", script, check=False).stderr


def test_the_kernels_have_no_fallback_for_an_unknown_compiler():
    command = ["c++", "-std=c++17", "-E", "-xc++", "-Icsrc", "csrc/gpu/lanes.cuh"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "no implementation for this compiler" in result.stderr
