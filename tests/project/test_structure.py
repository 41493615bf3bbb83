"""The checks of the project's structure find what they are for, and its tables agree."""

import inspect
import pickle
import pickletools
import runpy

import pytest

import fused_optim
from fused_optim._options import common
from fused_optim.compat import apex
from harness import ROOT, parameters, step_together


@pytest.mark.parametrize(
    ("folder", "included", "is_allowed"),
    [
        ("engine", '"passes/pass.h"', True),
        ("torch", "<pybind11/pybind11.h>", True),
        ("passes", '"engine/program.h"', False),
        ("cpu", '"gpu/backend.h"', False),
        ("gpu", '"vendor/streams.h"', True),
        ("gpu", '"vendor/nvidia/apis.h"', False),
        ("gpu", "<cuda_runtime.h>", False),
        ("vendor", '"gpu/backend.h"', False),
        ("engine", '"cpu/backend.h"', False),
        ("engine", "<pybind11/pybind11.h>", False),
        ("new", "<vector>", False),
    ],
)
def test_includes_may_only_run_downwards(folder, included, is_allowed, tmp_path):
    violations = runpy.run_path(ROOT / "tools/check_includes.py")["violations"]
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "file.h").write_text(f"#include {included}\n")
    assert (not violations(tmp_path)) == is_allowed


@pytest.mark.parametrize(
    "code",
    ["#if __CUDA_ARCH__", "__shfl_down(x, 1)", "i % warpSize", "hipMalloc(&p, 1)", "__ballot(x)"],
)
def test_only_the_vendor_layer_knows_a_vendor(code, tmp_path):
    violations = runpy.run_path(ROOT / "tools/check_includes.py")["violations"]
    for folder in ("vendor", "gpu"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "file.h").write_text(f"{code}\n")
    [violation] = violations(tmp_path)
    assert "gpu/file.h: only vendor/ may use" in violation


def test_each_common_option_has_a_type_a_default_and_a_place_in_every_signature(kind):
    assert common.CommonOptions.__annotations__.keys() == common.DEFAULTS.keys()
    assert common.DEFAULTS.keys() <= inspect.signature(kind.cls).parameters.keys()


def test_a_pickle_names_nothing_private(kind):
    step_together(optimizer := kind(parameters(), offload="state"))
    pickled = pickle.dumps([optimizer, fused_optim.GradScaler("cpu"), fused_optim.clip_grad_norm_])
    texts = {
        argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)
    }
    assert {text for text in texts if text.startswith("fused_optim")} == {"fused_optim"}


def test_a_pickle_of_a_later_release_says_so(kind):
    state = kind(parameters()).__getstate__()
    state["fused_optim"]["version"] += 1
    with pytest.raises(ValueError, match="upgrade fused-optim"):
        kind.cls.__new__(kind.cls).__setstate__(state)


@pytest.mark.parametrize(
    ("released", "expected"),
    [
        ("_clip\nclip_grad_norm_", fused_optim.clip_grad_norm_),
        ("_rule\nState", fused_optim.State),
        ("_ascend\nget_npu_versions", fused_optim.device.get_npu_versions),
        ("compat._ops\nMultiTensorApply", apex.MultiTensorApply),
    ],
)
def test_released_pickles_of_other_public_names(released, expected):
    assert pickle.loads(f"cfused_optim.{released}\n.".encode()) is expected
