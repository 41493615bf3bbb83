"""The self-check, the benchmark and the example, run as a user runs them."""

import argparse
import dataclasses
import json
import re
import runpy

import pytest
import torch

from fused_optim.bench import _offload_iterations, _run, _workloads
from fused_optim.bench._case import OURS
from fused_optim.bench._cases import CASES
from harness import ISAS, ROOT, python, torchrun

TRAIN = ROOT / "examples/train.py"


def test_the_self_check_steps_on_each_device():
    report = python("-m", "fused_optim").stdout
    assert re.search(rf"cpu: .*\({ISAS[-1]}, \d+ threads\): step ok", report)
    assert report.count("step ok") == 1 + torch.cuda.device_count()


def test_the_self_check_fails_with_the_reason():
    result = python("-m", "fused_optim", check=False, FUSED_OPTIM_CPU_ISA="sse9")
    assert result.returncode == 1
    assert "cpu: step FAILED: FUSED_OPTIM_CPU_ISA is 'sse9'" in result.stderr


def test_the_benchmark_prints_a_table_and_writes_json(tmp_path, device):
    options = f"--device {device} --cases sgd --workloads resnet50 --seconds 0.01"
    file = tmp_path / "results.json"
    result = python("-m", "fused_optim.bench", *options.split(), "--json", file)
    assert re.search(r"\| speed-up +\| +[\d.]+× \|", result.stdout)
    assert re.search(r"\| ours +\| +[\d.]+ ±\d+% \|", result.stdout)
    written = json.loads(file.read_text())
    assert written["tables"][f"{device}/sgd"]["markdown"] in result.stdout
    [row] = written["rows"]
    assert row["ms"].keys() == row["spread"].keys() >= {"ours", "torch fused"}


@pytest.fixture
def runner(device, monkeypatch):
    monkeypatch.setitem(_workloads.WORKLOADS, "small", lambda: [(300, 50), (7,)])
    names = {
        OURS,
        "torch fused",
        "torch default",
        "torch foreach",
        "torch loop",
        "torch",
        "built-in",
    }
    return _run.Runner(torch.device(device), 0.0, 1e9, names)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.compiler] * (name == "rule")) for name in CASES]
)
def test_ours_and_torch_pass_each_cases_check(runner, name):
    row = runner.run(CASES[name], "small")
    if torch.distributed.is_initialized():  # by the case on DTensors
        torch.distributed.destroy_process_group()
    assert row.notes == []
    assert row.times.keys() == runner.contenders & CASES[name].contenders.keys()


@pytest.mark.parametrize("name", ["adamw", "sgd", "lamb", "scale", "clip"])
def test_the_benchmark_does_not_time_a_wrong_result(runner, name):
    idle = dataclasses.replace(CASES[name], contenders={OURS: lambda params: lambda: None})
    with pytest.raises(_run.WrongResult):
        runner.run(idle, "small")


def test_the_offload_benchmark_compares_with_the_fastest_peer_and_outlives_a_failure(monkeypatch):
    def iterate(ms, *_):
        return _offload_iterations._Result(float(ms), [])

    monkeypatch.setattr(_offload_iterations, "_iterate", iterate)
    times = {"no offload": 1, "ours": 4, "torchao": 12, "DeepSpeed a": "fails", "DeepSpeed b": 10}
    table = _offload_iterations._table("", times | {"torchao c": 2}, re.compile("[^c]$"), 1, 1)
    assert [next(table) for _ in range(5)][1:] == [
        ["no offload", "1", ""],
        ["ours", "4", "2.50×"],
        ["torchao", "12", ""],
        ["DeepSpeed b", "10", ""],
    ]
    with pytest.raises(RuntimeError, match=r"rows failed.*: DeepSpeed a$"):
        next(table)


def losses(*arguments):
    """First, last and held-out loss: ours, then torch's."""
    rows = python(TRAIN, *arguments).stdout.splitlines()[-2:]
    return [[float(figure) for figure in row.split()[2:5]] for row in rows]


@pytest.mark.parametrize("name", ["adamw", "sgd", "lamb", "lion", "muon"])
@pytest.mark.slow
def test_the_example_learns(name):
    ours, theirs = losses("--optimizer", name, "--steps", 12)
    assert ours[2] < 0.8 * ours[0]
    assert name not in ("adamw", "sgd") or ours == pytest.approx(theirs, abs=2e-3)


@pytest.mark.slow
def test_the_example_reads_a_file_in_the_encoding_that_is_named(tmp_path):
    (file := tmp_path / "text").write_text("naïve café\r\n" * 500, encoding="utf-16")
    [first, _, held_out], _ = losses("--text", file, "--encoding", "utf-16", "--steps", 24)
    assert held_out < first / 2


@pytest.mark.parametrize(("text", "message"), [(None, "No such file"), ("short", "has 5 bytes")])
def test_the_example_explains_a_bad_file(tmp_path, text, message):
    if text:
        (tmp_path / "text").write_text(text)
    result = python(TRAIN, "--text", tmp_path / "text", check=False)
    assert result.returncode == 2
    assert message in result.stderr


def read_as_the_examples_do(file, *options):
    corpus, parser = runpy.run_path(ROOT / "examples/corpus.py"), argparse.ArgumentParser()
    corpus["add_text_options"](parser)
    return corpus["read_text"](parser, parser.parse_args(["--text", str(file), *options]))


@pytest.mark.parametrize(
    ("text", "encoding", "options"),
    [
        ("Plain words.\n" * 50 + "🙂🚀🎉\n", "utf-8", []),
        ("naïve café\n", "utf-8-sig", []),
        ("naïve 🙂\n", "utf-16", ["--encoding", "utf-16"]),
        ("naïve café, 5 €\n", "cp1252", ["--encoding", "cp1252"]),
    ],
    ids=["emoji", "byte order mark", "utf-16", "cp1252"],
)
def test_the_examples_read_utf_8_or_the_encoding_that_is_named(tmp_path, text, encoding, options):
    (file := tmp_path / "text").write_text(text, encoding, newline="\r\n")
    assert read_as_the_examples_do(file, *options) == text


@pytest.mark.parametrize(
    ("encoding", "options"), [("utf-16", []), ("cp1252", []), ("utf-8", ["--encoding", "utf-9"])]
)
def test_other_bytes_get_the_files_name_and_the_option(tmp_path, capsys, encoding, options):
    (file := tmp_path / "text").write_text("naïve café", encoding)
    with pytest.raises(SystemExit):
        read_as_the_examples_do(file, *options)
    assert re.search(
        f"cannot read {re.escape(str(file))}: .* with --encoding", capsys.readouterr().err
    )


@pytest.mark.parametrize(
    "way", [[], ["--offload", "weights", "--lora", 4]], ids=["default", "lora"]
)
def test_the_offload_example_learns(device, way):
    pytest.importorskip("peft")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    options = ["--size", "tiny", "--context", 32, "--batch", 8, "--steps", 30, *way]
    report = python(ROOT / "examples/offload.py", *options, **hidden).stdout
    first, last = map(float, re.search(r"loss (\S+) to (\S+)", report).groups())
    assert last < first
    assert "in device memory" not in report


@pytest.mark.parametrize("layer", [0, 3])
def test_the_diverging_example_finds_the_layer_and_skips_its_spikes(layer):
    report = python(ROOT / "examples/diverge.py", "--layer", layer).stdout
    assert f"at steps [100, 130], and the jump starts in blocks.{layer}" in report
    assert "2 steps are skipped" in report
    unguarded, guarded = map(float, re.search(r"(\S+) without, and (\S+) with", report).groups())
    assert unguarded > 2 * guarded


def test_the_finetuning_example_learns_a_file_as_the_stock_trainer_does(tmp_path):
    pytest.importorskip("transformers")
    (file := tmp_path / "text").write_text("The naïve café opens.\r\n" * 60, encoding="utf-16")
    options = ["--text", file, "--encoding", "utf-16", "--optimizer", "CPUAdam"]
    options += ["--steps", 3, "--context", 16]
    report = python(ROOT / "examples/finetune.py", *options, "--compare").stdout
    before, after = map(float, re.search(r": (\S+) to (\S+)$", report).groups())
    assert after < before / 2
    assert after == pytest.approx(float(re.search(r"stock Trainer: (\S+)", report)[1]), rel=1e-3)


def test_the_sharded_example_resumes_on_another_number_of_ranks(device, tmp_path):
    pytest.importorskip("transformers")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {"NCCL_IB_DISABLE": "1"}
    losses = []
    for ranks, steps in ((2, 5), (3, 10)):
        run = torchrun(ranks, ROOT / "examples/sharded.py", tmp_path, "--steps", steps, **hidden)
        losses += map(float, re.findall(r"held-out loss (\S+)", run.stdout))
    started, saved, resumed, ended = losses
    assert started > saved == resumed > ended
    assert float(re.search(r"(\S+) bytes of state", run.stdout)[1]) < 4.2


@pytest.mark.compiler
def test_the_adapters_example_reaches_the_loss_of_prodigyopt():
    for package in ("peft", "prodigyopt"):
        pytest.importorskip(package)
    report = python(ROOT / "examples/adapters.py", "--steps", 16, "--context", 8).stdout
    (before, ours), (_, theirs) = (map(float, x) for x in re.findall(r"(\S+) to (\S+);", report))
    assert ours < before - 0.01
    assert ours == pytest.approx(theirs, abs=1e-3)
