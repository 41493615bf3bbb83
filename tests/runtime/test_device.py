"""fused_optim.device. With no NPU at hand, stand-ins play torch.npu and npu-smi."""

import platform
import types

import pytest
import torch

from fused_optim import device as module
from harness import python


def answers():
    names = ("device_name", "nccl_backend", "visible_devices_keyword", "resource_name", "device_id")
    return [getattr(module, f"get_{name}")() for name in names]


def config_with(name):
    return types.SimpleNamespace(trainer=types.SimpleNamespace(device=name))


def test_on_a_cpu_and_nothing_is_detected_on_import():
    script = """
import types
from fused_optim import device as d
assert not {"is_cuda_available", "is_npu_available"} & vars(d).keys()
from fused_optim.device import *
set_expandable_segments(True)
auto_set_device(config := types.SimpleNamespace(trainer=types.SimpleNamespace(device="cuda")))
print(is_cuda_available, is_npu_available, is_torch_npu_available(False), get_device_name(),
      get_torch_device().__name__, get_device_id(), *get_device_capability(), get_nccl_backend(),
      get_resource_name(), is_support_ipc(), config.trainer.device)
"""
    expected = "False False False cpu torch.cpu cpu None None gloo CPU False cuda"
    assert python("-c", script, CUDA_VISIBLE_DEVICES="").stdout.strip() == expected


@pytest.mark.cuda
def test_on_a_gpu():
    assert answers() == ["cuda", "nccl", "CUDA_VISIBLE_DEVICES", "GPU", 0]
    assert module.get_device_capability() == torch.cuda.get_device_capability()
    assert module.is_cuda_available is module.is_support_ipc() is True
    script = """
import torch, fused_optim
fused_optim.device.set_expandable_segments(True)
kept = torch.ones(9, device="cuda")
print(torch.cuda.memory_snapshot()[0]["is_expandable"])
"""
    result = python("-c", script, PYTORCH_CUDA_ALLOC_CONF="backend:native")
    assert result.stdout.strip() == "True"


@pytest.fixture
def ascend(monkeypatch, tmp_path):
    """Returns the toolkit's file. Only card 4 answers."""
    npu = types.SimpleNamespace(is_available=lambda: True, current_device=lambda: 2)
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setitem(vars(module), "is_cuda_available", False)
    monkeypatch.setitem(vars(module), "is_npu_available", module.is_torch_npu_available())
    (tool := tmp_path / "npu-smi").write_text(
        '#!/bin/sh\n[ "$*" = "info -t board -i 4" ] || exit 1\n'
        'printf "\\tNPU ID : 4\\n\\tSoftware Version     : 25.3.RC1.2\\n\\tFirmware : 7\\n"\n'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    info = tmp_path / f"{platform.machine()}-linux/ascend_toolkit_install.info"
    info.parent.mkdir()
    info.write_bytes(b"package_name=x\r\ninnerversion=V100\r\nversion=8.3.RC1\r\n")
    return info


def test_on_an_npu(ascend):
    assert answers() == ["npu", "hccl", "ASCEND_RT_VISIBLE_DEVICES", "NPU", 2]
    assert module.get_device_capability() == (None, None)
    assert module.get_npu_versions() == ("25.3.RC1.2", "8.3.RC1")
    assert module.is_support_ipc()
    ascend.write_text("\ufeffversion=8.2.RC1")
    assert not module.is_support_ipc()
    configs = [config_with("cuda"), config_with("cpu"), None, types.SimpleNamespace()]
    for config in configs:
        module.auto_set_device(config)
    assert [config.trainer.device for config in configs[:2]] == ["npu", "cpu"]


def test_versions_that_cannot_be_found(ascend, tmp_path):
    for damage, message in [
        (lambda: ascend.write_text("innerversion=1"), "no version= line"),
        (ascend.unlink, "set ASCEND_HOME_PATH"),
        (lambda: (tmp_path / "npu-smi").write_text("#!/bin/sh\n"), "no Software Version"),
        ((tmp_path / "npu-smi").unlink, "could not run npu-smi"),
    ]:
        damage()
        with pytest.raises(RuntimeError, match=message):
            module.get_npu_versions()


@pytest.mark.parametrize(
    ("software", "cann", "expected"),
    [
        ("25.3.rc1", "8.3.rc1", True),
        ("25.3.RC1.2", "8.3.RC2.alpha001", True),
        ("25.5.t3.b001", "8.3.0", True),
        ("25.10.0", "10.0", True),
        ("25.3.rc0", "8.3.rc1", False),
        ("25.2.0", "9.0.0", False),
        ("26.0.rc1", "8.2.RC1", False),
    ],
)
def test_ipc_versions(software, cann, expected):
    assert module.check_ipc_version_support(software, cann) is expected


def test_a_version_that_is_none():
    with pytest.raises(RuntimeError, match="'unknown'"):
        module.check_ipc_version_support("1.0", "unknown")


def test_versions_by_verls_names_and_by_ours():
    check = module.check_ipc_version_support
    assert check(software_version="25.3.rc1", cann_version="8.3.rc1")
    assert not check(software="25.3.rc1", cann="8.2.0")
    with pytest.raises(TypeError, match="one software version and one of CANN"):
        check("25.3.rc1")


def test_a_host_that_is_shown_no_npu_still_names_ascends_variable(ascend, monkeypatch):
    monkeypatch.setattr(torch.npu, "is_available", lambda: False)
    monkeypatch.setitem(vars(module), "is_npu_available", False)
    assert module.get_visible_devices_keyword() == "ASCEND_RT_VISIBLE_DEVICES"
