"""The check that a HIP build gives each GPU. A CUDA build can be told to give it too."""

import re
import threading

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rules
from fused_optim import _C, FusedAdamW, _self_check, ops
from fused_optim._jit import compilers, kernels, source
from fused_optim._runtime import admission
from harness import ROOT, assert_same, parameters, python, snapshot, step_together

pytestmark = pytest.mark.cublas
CPU = torch.device("cpu")


@pytest.fixture
def unchecked(monkeypatch):
    """As in a new process with a HIP build. The GPU's kernels stay this build's own."""
    options = compilers.Nvrtc("sm_90").options
    monkeypatch.setattr(_C, "GPU_IS_PORTABLE", True)
    monkeypatch.setattr(admission, "_verdicts", {})
    monkeypatch.setattr(kernels, "_loaded", {})
    for_gpu = compilers.for_gpu

    def compiler(gpu):
        (chosen := for_gpu(gpu)).options = options
        return chosen

    monkeypatch.setattr(compilers, "for_gpu", compiler)
    return options


def plant(monkeypatch, key, is_faulty):
    """After the steps of each case, flips the last bit of one value of that state."""
    take_steps = _self_check._take_steps

    def faulty_steps(optimizer, params):
        take_steps(optimizer, params)
        for entry in optimizer.state.values():
            for name, value in entry.items():
                if re.fullmatch(key, name) and value.numel() > 9 and is_faulty(value):
                    value.view(-1).view(torch.uint8)[9 * value.element_size()] ^= 1

    monkeypatch.setattr(_self_check, "_take_steps", faulty_steps)


def test_a_sound_device_passes_whatever_torchs_defaults(device, set_default_dtype):
    set_default_dtype(torch.bfloat16)
    _self_check._values.cache_clear()
    before = torch.get_rng_state()
    with register_optimizer_step_pre_hook(lambda *_: pytest.fail("a hook")):
        assert _self_check.built_in_kernels(torch.device(device)) == ""
    assert_same(torch.get_rng_state(), before)


@pytest.mark.compiler
def test_a_sound_compiler_passes(device):
    assert _self_check.compiled_rules(torch.device(device)) == ""


def test_it_has_a_format_for_each_kernel(monkeypatch):
    variants = set()

    def note(name, code, gpu, variant):
        variants.add(variant)
        raise LookupError

    monkeypatch.setattr(kernels, "_load", note)
    monkeypatch.setattr(kernels, "_loaded", {})
    for dtype, options in _self_check._FORMATS:
        with pytest.raises(LookupError):
            step_together(rules.AdamW(parameters("cpu", dtype, _self_check._SHAPES), **options))
    listed = (ROOT / "csrc/formats/variants.h").read_text().partition("using StepVariants")[2]
    assert variants == set(range(len(re.findall("Fixed|AnyFormats", listed.partition(";")[0]))))


@pytest.mark.parametrize(
    ("key", "case"),
    [
        ("exp_avg_sq", "AdamW on torch.float32"),
        ("exp_avg_q8v1", "AdamW on torch.float32 with {'state_dtype': 'int8'}"),
        ("master_low16v1", "AdamW on torch.bfloat16 with {'master_weights': True"),
        ("row_var", "Adafactor on torch.float32"),
    ],
)
def test_one_wrong_bit_is_found_and_named(key, case, monkeypatch):
    """The first run of each case stands for the GPU."""
    runs, take_steps = [], _self_check._take_steps
    monkeypatch.setattr(_self_check, "_take_steps", lambda *a: (runs.append(0), take_steps(*a)))
    plant(monkeypatch, key, lambda _: len(runs) % 2 == 1)
    assert _self_check.built_in_kernels(CPU).startswith(f"in {case}")


@pytest.mark.cuda
def test_a_faulty_gpu_is_refused_for_good(unchecked, monkeypatch):
    with monkeypatch.context() as patch:
        plant(patch, "exp_avg_q8v1", lambda value: value.is_cuda)
        with pytest.raises(RuntimeError, match=r"refuses cuda:0 .* in AdamW on .*int8"):
            admission.admit(0)
    with pytest.raises(RuntimeError, match="failed its self-check"):
        admission.admit(0)


@pytest.mark.cuda
@pytest.mark.skipif(not _C.GPU_IS_PORTABLE, reason="needs a portable build: make portable")
def test_the_first_use_checks_and_a_refusal_writes_nothing(unchecked, monkeypatch):
    plant(monkeypatch, "exp_avg_sq", lambda value: value.is_cuda)
    optimizer = FusedAdamW(params := parameters("cuda"))
    before = snapshot(optimizer)
    for use in (lambda: step_together(optimizer), lambda: ops.scale_(params, 2.0)):
        with pytest.raises(RuntimeError, match="refuses cuda:0"):
            use()
    assert_same(optimizer, before)


@pytest.mark.cuda
@pytest.mark.parametrize("fault", ["--fmad=true", "--prec-div=false", "shuffles of zeros"])
def test_a_compiler_that_miscompiles_is_refused(fault, unchecked, monkeypatch):
    if fault.startswith("--"):
        flag = fault.partition("=")[0]
        unchecked[:] = [fault if each.startswith(flag) else each for each in unchecked]
    else:
        text = source.Source.for_variant
        zeros = "#define __shfl_xor_sync(...) 0\n"
        monkeypatch.setattr(source.Source, "for_variant", lambda *a: zeros + text(*a))
    optimizer = rules.AdamW(parameters("cuda"))
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"refuses cuda:0 .* in a compiled rule"):
        step_together(optimizer)
    assert_same(optimizer, before)


@pytest.mark.cuda
def test_threads_share_one_check_which_has_none_of_their_modes(unchecked, monkeypatch):
    seen, check = [], _self_check.built_in_kernels

    def noting(device):
        seen.append((torch.is_inference_mode_enabled(), torch.get_default_device()))
        return check(device)

    def use():
        with torch.inference_mode(), torch.device("cuda"):
            admission.admit(0)

    monkeypatch.setitem(admission.CHECKS, "built_in_kernels", noting)
    for thread in (threads := [threading.Thread(target=use) for _ in range(3)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [(False, CPU)]
    assert admission._verdicts == {(0, "built_in_kernels"): ""}


@pytest.mark.cuda
def test_the_command_runs_it():
    script = """
import runpy
from fused_optim import _self_check
_self_check._compare = lambda case, *_: f"{case} is wrong"
runpy.run_module("fused_optim", run_name="__main__")
"""
    result = python("-c", script, check=False)
    assert result.returncode == 1
    assert re.search("cuda:0: step FAILED: .*AdamW on torch.float32 .* is wrong", result.stderr)
