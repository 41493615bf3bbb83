"""state_dir, and the rest of CPUAdam and HybridAdam that needs no GPU."""

import contextlib
import copy
import errno
import gc
import inspect
import os
import pickle
import resource
import shutil
from pathlib import Path

import pytest
import torch

from fused_optim import CPUAdam, CPUAdamW, FusedAdam, FusedAdamW, HybridAdam
from fused_optim._step.resolver import Resolver
from harness import (
    MODES,
    assert_same,
    clones,
    give_grads,
    parameters,
    params_of,
    snapshot,
    step_together,
    through_a_file,
)

SHAPES = [(300, 411), (), (0,), (5, 7)]


def mapped_under(directory):
    return Path("/proc/self/maps").read_text().count(str(directory))


@pytest.mark.parametrize("cls", [CPUAdam, HybridAdam])
def test_files_change_no_bit_and_checkpoints_work_as_usual(cls, precision, tmp_path):
    dtype, options = MODES[precision]
    params = parameters("cpu", dtype, SHAPES)
    plain, filed = cls(params, **options), cls(clones(params), state_dir=tmp_path, **options)
    step_together(plain, filed, steps=2)
    resumed = cls(clones(params), state_dir=str(tmp_path / "new/folder"), **options)
    resumed.load_state_dict(through_a_file(filed.state_dict()))
    others = [filed, resumed, copy.deepcopy(filed), pickle.loads(pickle.dumps(filed))]
    step_together(plain, *others)
    for optimizer in others:
        assert_same(optimizer, plain)
        assert optimizer.memory_report()["by_memory"]["pageable"] <= 8 * len(SHAPES)


def test_a_checkpoint_holds_no_neighbours_of_its_tensors(tmp_path):
    optimizer = CPUAdam(parameters(shapes=[(3,)] * 50), state_dir=tmp_path)
    step_together(optimizer)
    loaded = through_a_file(optimizer.state_dict())["state"]
    assert {entry["exp_avg"].untyped_storage().nbytes() for entry in loaded.values()} == {12}


def test_files_go_with_the_optimizer_and_many_tensors_need_few(tmp_path):
    descriptors = len(os.listdir("/proc/self/fd"))
    optimizer = CPUAdam(parameters(shapes=[(100,)] * 3000), state_dir=tmp_path)
    step_together(optimizer)
    assert optimizer.memory_report()["by_memory"] == {"file": 3000 * 800, "pageable": 3000 * 4}
    assert 0 < mapped_under(tmp_path) < 20
    assert len(os.listdir("/proc/self/fd")) == descriptors
    del optimizer
    gc.collect()
    assert mapped_under(tmp_path) == 0
    assert not any(tmp_path.iterdir())


def test_state_that_was_moved_returns_to_its_file(tmp_path):
    optimizer = CPUAdam(parameters(), state_dir=tmp_path)
    step_together(optimizer)
    report = optimizer.memory_report()
    for entry in optimizer.state.values():
        entry.update({key: value.clone() for key, value in entry.items()})
    assert "file" not in optimizer.memory_report()["by_memory"]
    step_together(optimizer)
    assert optimizer.memory_report() == report


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_load_that_runs_out_of_disk_does_not_pass_for_a_whole_one(tmp_path):
    step_together(source := CPUAdam(parameters(shapes=[(5,), (1 << 20,)])))
    optimizer = CPUAdam(clones(params_of(source)), state_dir=tmp_path)
    with files_of_at_most(1 << 20), pytest.raises(OSError, match="could not reserve"):
        optimizer.load_state_dict(source.state_dict())
    with pytest.raises(RuntimeError, match="load_state_dict was stopped midway"):
        optimizer.step()
    optimizer.load_state_dict(source.state_dict())
    assert_same(optimizer, source)


def test_a_file_that_cannot_grow_is_an_exception_and_changes_nothing(tmp_path):
    optimizer = CPUAdam(parameters(shapes=[(5,), (1 << 20,)]), state_dir=tmp_path)
    give_grads(params_of(optimizer))
    before, refused = snapshot(optimizer), pytest.raises(OSError, match="reserve 4194304 bytes")
    with files_of_at_most(1 << 20), refused as caught:
        optimizer.step()
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path))
    assert_same(optimizer, before)
    optimizer.step()
    assert len(optimizer.state) == 2


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"offload_compute": "npu"}, ValueError),
        ({"offload_compute": None}, ValueError),
        ({"gpu_state_bytes": -1}, ValueError),
        ({"gpu_state_bytes": float("nan")}, ValueError),
        ({"gpu_state_bytes": "1GB"}, TypeError),
        ({"state_dir": 3}, TypeError),
        ({"state_dir": __file__}, OSError),
    ],
)
def test_bad_placement_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        HybridAdam(parameters(), **options)


def test_the_signatures_are_fused_adams_and_then_their_own():
    def names(cls):
        return list(inspect.signature(cls).parameters)

    assert names(CPUAdam) == names(CPUAdamW) == [*names(FusedAdam), "offload_compute", "state_dir"]
    assert names(HybridAdam) == [*names(CPUAdam), "gpu_state_bytes"]
    with pytest.raises(TypeError, match="gpu_state_bytes"):
        CPUAdam(parameters(), gpu_state_bytes=1)


def test_ctrl_c_does_not_part_new_weights_from_their_state(monkeypatch, ctrl_c):
    params = parameters()
    plain, interrupted = FusedAdamW(params), FusedAdamW(clones(params))
    give_grads(params)
    plain.step()
    for param, model in zip(params_of(interrupted), params, strict=True):
        param.grad = model.grad
    commit = Resolver.commit
    monkeypatch.setattr(
        Resolver,
        "commit",
        lambda self: (ctrl_c(), commit(self)),
    )
    with pytest.raises(KeyboardInterrupt):
        interrupted.step()
    assert_same(interrupted, plain)


@pytest.mark.parametrize("key", ["exp_avg_sq_q8v1", "exp_avg_q8v1_scales", "master_low16v1"])
def test_any_one_array_that_was_replaced_returns_to_its_file(key, tmp_path):
    params = parameters("cpu", torch.bfloat16, [(5000,)])
    step_together(optimizer := CPUAdam(params, state_dir=tmp_path, state_dtype="int8"), steps=2)
    report, entry = optimizer.memory_report(), optimizer.state[params[0]]
    entry[key] = entry[key].clone()
    step_together(optimizer)
    assert optimizer.memory_report() == report


def test_tensors_of_middling_size_share_their_files_too(tmp_path):
    step_together(optimizer := CPUAdam(parameters(shapes=[(1 << 16,)] * 100), state_dir=tmp_path))
    assert optimizer.memory_report()["by_memory"]["file"] == 200 << 18
    assert mapped_under(tmp_path) < 12


def test_a_pickle_opens_where_its_folder_cannot_be_made(tmp_path):
    step_together(optimizer := CPUAdam(parameters(), state_dir=tmp_path / "mount/state"))
    pickled = pickle.dumps(optimizer)
    shutil.rmtree(tmp_path / "mount")
    (tmp_path / "mount").touch()
    opened = pickle.loads(pickled)
    assert_same(opened.torch_state_dict()["state"], optimizer.torch_state_dict()["state"])
    with pytest.raises(OSError, match="mount/state"):
        step_together(opened)
    assert_same(opened, optimizer)
    (tmp_path / "mount").unlink()
    step_together(opened, optimizer)
    assert_same(opened, optimizer)
