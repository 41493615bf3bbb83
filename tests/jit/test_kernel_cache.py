"""Compiling traced rules, and keeping the results. NVRTC needs no GPU for this."""

import logging
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rules
from fused_optim import _C, orthogonalize, rule
from fused_optim._jit import cache, kernels
from fused_optim._jit.compilers import HostCompiler, Nvrtc
from harness import ROOT, assert_same, parameters, python, snapshot, step_together

SOURCE = rules.source_of(0.5)


class Recorder:
    """Counts its compilations, whose result is the source."""

    target, entry_points, needs, release = "test", "cpu/traced.h", "a recorder", "1"

    def __init__(self, **changes):
        self.options, self.count = [], 0
        vars(self).update(changes)

    def version(self):
        if self.release is None:
            raise RuntimeError("there is none")
        return self.release

    def compile(self, text):
        self.count += 1
        return text.encode()


def compiles(code=SOURCE, variant=0, **changes):
    compiler = Recorder(**changes)
    image = kernels.image_of("Test", code, variant, compiler)
    assert image == code.for_variant(variant, compiler.entry_points).encode()
    return compiler.count


@pytest.fixture(autouse=True)
def _empty(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_OPTIM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(kernels, "_loaded", {})


@pytest.fixture
def nvrtc():
    try:
        return [each for each in _C.gpu_compiler_targets() if int(each[3:]) >= 70]
    except RuntimeError as error:
        if "nvrtc" in os.environ.get("EXTRAS", ""):
            raise
        pytest.skip(str(error))


def test_the_key_has_source_headers_options_target_and_version(monkeypatch):
    assert [compiles(), compiles()] == [1, 0]
    assert compiles(rules.source_of(0.25)) == compiles(variant=1) == 1
    assert compiles(options=["-O0"]) == compiles(target="other") == compiles(release="2") == 1
    monkeypatch.setattr(kernels, "_headers_digest", lambda: "changed")
    assert compiles() == 1


def test_it_is_private_and_leaves_nothing_but_entries():
    compiles()
    [entry] = cache.directory().iterdir()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (cache.directory(), entry)] == [0o700, 0o600]


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b"x" + b[1:]])
def test_a_damaged_entry_is_built_again(damage):
    compiles()
    [entry] = cache.directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


def test_what_a_killed_process_left_is_ignored_and_later_removed():
    compiles()
    old, fresh = (cache.directory() / f"partial-{name}" for name in ("old", "fresh"))
    for path in (old, fresh):
        path.write_bytes(b"half")
    os.utime(old, (0, 0))
    assert compiles(variant=1) == 1
    assert (old.exists(), fresh.exists()) == (False, True)


def test_a_directory_that_others_can_write_is_not_trusted(caplog):
    compiles()
    cache.directory().chmod(0o777)
    assert compiles() == 1
    assert "others can write" in caplog.text


def test_a_home_that_cannot_be_written(monkeypatch, caplog):
    monkeypatch.delenv("FUSED_OPTIM_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", __file__)  # not even root can make a directory in it
    assert [compiles(), compiles()] == [1, 1]
    assert "set FUSED_OPTIM_CACHE_DIR" in caplog.text


def test_without_a_compiler_the_cache_alone_serves(monkeypatch):
    compiles()
    assert compiles(release=None) == 0
    with pytest.raises(RuntimeError, match="needs a recorder to build one, but there is none"):
        compiles(variant=1, release=None)
    monkeypatch.setenv("FUSED_OPTIM_DISABLE_JIT", "1")
    assert compiles(release="2") == 0
    with pytest.raises(RuntimeError, match="FUSED_OPTIM_DISABLE_JIT is set"):
        compiles(variant=1)


def test_a_step_that_cannot_compile_changes_nothing(monkeypatch):
    optimizer = rules.Descent(parameters(), 0.1)
    before = snapshot(optimizer)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"Descent .* needs a C\+\+17 compiler.*install g\+\+"):
        step_together(optimizer)
    assert_same(optimizer, before)


@pytest.mark.compiler
def test_a_python_without_memfd_create_loads_a_rule(monkeypatch):
    """As conda's is."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    (weights := torch.ones(1)).grad = torch.ones(1)
    rules.Descent([weights], 0.25).step()
    assert weights == 0.75


@pytest.mark.compiler
def test_threads_compile_once_and_the_time_is_logged(device, caplog):
    caplog.set_level(logging.INFO, "fused_optim")
    optimizers = [rules.Descent(parameters(device), 0.1) for _ in range(4)]
    list(ThreadPoolExecutor(4).map(step_together, optimizers))
    [record] = (each for each in caplog.records if "SelfCheck" not in each.getMessage())
    assert record.getMessage().startswith("Compiled Descent for ")


@pytest.mark.compiler
def test_eight_processes_start_at_once():
    script = """
import os, torch, rules
for _ in range(3):
    os.fork()
weights = torch.ones(1)
weights.grad = torch.ones(1)
rules.Descent([weights], 0.25).step()
os.write(1, f"{weights.item()} ".encode())
"""
    path = os.pathsep.join([str(ROOT / "tests/support"), os.environ.get("PYTHONPATH", "")])
    early = "import torch._dynamo\n"  # once, and not in each
    result = python("-c", early + script, PYTHONPATH=path, FUSED_OPTIM_CPU_ISA="scalar")
    assert result.stdout.split() == ["0.75"] * 8
    assert len(list(cache.directory().iterdir())) == 1


@pytest.mark.compiler
def test_the_host_compilers_log_is_in_the_error():
    with pytest.raises(RuntimeError, match="no_such_name"):
        HostCompiler().compile("int x = no_such_name;")


@pytest.mark.parametrize("variant", [0, 8, 11, 12])
def test_nvrtc_makes_a_cubin(nvrtc, variant):
    image = kernels.image_of("Test", SOURCE, variant, Nvrtc(nvrtc[0]))
    assert image.startswith(b"\x7fELF")
    assert b"fo_prepare" in image


def test_nvrtc_compiles_sums_along_rows_and_columns(nvrtc):
    def function(p, g, m, factor):
        return p - factor * g / g.norm(dim=-1, keepdim=True), m + g.amax(-2, keepdim=True) / p.sum()

    assert (code := rules.source_of(0.5, function)).passes > 1
    assert kernels.image_of("Test", code, 0, Nvrtc(nvrtc[0])).startswith(b"\x7fELF")


def test_nvrtc_compiles_the_passes_around_an_iteration(nvrtc):
    def function(p, g, m, factor):
        u = orthogonalize(m := m + g)
        return p - factor * u / u.norm(dim=-1, keepdim=True), m

    assert "FindDivisor" in (code := rules.source_of(0.5, function)).rule
    assert kernels.image_of("Test", code, 0, Nvrtc(nvrtc[0])).startswith(b"\x7fELF")


def test_nvrtc_makes_ptx_for_a_gpu_newer_than_itself(nvrtc):
    image = kernels.image_of("Test", SOURCE, 0, Nvrtc("sm_990"))
    assert f".target {nvrtc[-1]}".encode() in image


def test_nvrtcs_log_is_in_the_error(nvrtc):
    with pytest.raises(RuntimeError, match="no_such_name"):
        Nvrtc(nvrtc[0]).compile("int x = no_such_name;")
    with pytest.raises(RuntimeError, match="too new for sm_20"):
        Nvrtc("sm_20").compile("")


@pytest.mark.cuda
def test_ptx_runs_as_a_cubin_does(monkeypatch):
    params = parameters("cuda")
    cubin, ptx = (rules.AdamW([p.detach().clone() for p in params]) for _ in range(2))
    step_together(cubin)
    monkeypatch.setattr(kernels, "_loaded", {})
    monkeypatch.setattr(Nvrtc, "version", lambda _: "an older one")
    monkeypatch.setattr(_C, "gpu_compiler_targets", lambda: ["sm_75"])
    for param, model in zip(*(o.param_groups[0]["params"] for o in (ptx, cubin)), strict=True):
        param.grad = model.grad
    ptx.step()
    assert_same(ptx, cubin)


@pytest.mark.compiler
def test_each_rule_runs_its_own_code_after_descriptors_are_closed():
    script = """
import os, torch
from fused_optim import rule
for function in (lambda p, g: p + 1, lambda p, g: p + 2):
    weight = torch.zeros(1)
    weight.grad = torch.zeros(1)
    rule()(function)([weight]).step()
    print(int(weight))
    os.closerange(3, 1000)
"""
    assert python("-c", script, CUDA_VISIBLE_DEVICES="").stdout.split() == ["1", "2"]


@pytest.mark.compiler
@pytest.mark.parametrize("stage", ["tracing", "compiling"])
def test_a_child_forked_while_another_thread_builds_a_rule_can_build_its_own(stage, tmp_path):
    script = """
import logging, os, signal, sys, threading, torch
from fused_optim import rule
def stepped(function):
    weight = torch.zeros(1)
    weight.grad = torch.zeros(1)
    rule()(function)([weight]).step()
    return int(weight)
def pause(stage):
    if stage == sys.argv[1] and threading.current_thread().name == "other":
        reached.set()
        forked.wait()
reached, forked, log = threading.Event(), threading.Event(), logging.getLogger("fused_optim")
log.setLevel(logging.INFO)
log.addFilter(lambda _: pause("compiling"))
paused = lambda p, g: (pause("tracing"), p + 3)[1]
threading.Thread(target=stepped, args=[paused], name="other").start()
reached.wait()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(stepped(lambda p, g: p + 4))
forked.set()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    environment = {"CUDA_VISIBLE_DEVICES": "", "FUSED_OPTIM_CACHE_DIR": str(tmp_path)}
    result = python("-c", script, stage, **environment)
    assert result.stdout.strip() == "4"


def test_nvrtc_compiles_a_sum_over_parameters(nvrtc, monkeypatch):
    sources = []
    monkeypatch.setattr(kernels, "load", lambda name, source, *_: sources.append(source) or 1 / 0)
    optimizer = rule(rules.SPANNING)(rules.spanning)([param := torch.ones(2, requires_grad=True)])
    param.grad = torch.ones(2)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert kernels.image_of("Test", sources[0], 0, Nvrtc(nvrtc[0])).startswith(b"\x7fELF")
