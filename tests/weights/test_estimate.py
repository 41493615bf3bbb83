"""estimate's figures are those that a real run holds, and its command says what to type."""

import re
import sys

import pytest
import torch

import fused_optim
import fused_optim.extras
from fused_optim import CPUAdam, FusedAdamW, FusedMuon, estimate, muon_groups, offload_weights
from fused_optim.estimate.__main__ import main
from harness import MODES, each_kind, python
from host_offload import offloading_cpu_parameters
from streamed import Adapted, Net, Tied, WithBuffers, batch, train


def bytes_of(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def run(model, cls, **options):
    """The bytes of the weights, of the gradients, and the optimizer's report."""
    optimizer = cls(muon_groups(model) if cls is FusedMuon else model.parameters(), **options)
    model(batch("cpu")).backward()
    optimizer.step()
    params = list(model.parameters())
    return bytes_of(params), bytes_of(p.grad for p in params), optimizer.memory_report()


@each_kind(stands_for_kernels=True)
@pytest.mark.parametrize("mode", ["int8", "master", "stochastic-int8", "master-bf16", "int4"])
@pytest.mark.parametrize("build", [Tied, Adapted, WithBuffers], ids=lambda each: each.__name__)
def test_a_resident_run(kind, mode, build):
    dtype, options = MODES[mode]
    options = {**kind.options, **options, "ema_decay": 0.5}
    with torch.device("meta"):
        estimated = estimate(build().to(dtype), kind.cls, **options)
    weights, gradients, report = run(model := build().to(dtype), kind.cls, **options)
    held = weights + gradients + report["bytes"] + bytes_of(model.buffers())
    assert estimated == {"gpu_bytes": held, "host_bytes": 0, "file_bytes": 0}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("in_files", [False, True])
def test_an_offloaded_run(tmp_path, gradients, in_files):
    offload = {"gradients": gradients, "state_dir": tmp_path / "new" if in_files else None}
    estimated = estimate(model := Net().bfloat16(), " AdamW", offload=offload)
    assert not (tmp_path / "new").exists()
    with offloading_cpu_parameters():
        weights, own, report = run(model, FusedAdamW, offload=offload)
    away = dict.fromkeys(["host_bytes", "file_bytes"], 0)
    away["file_bytes" if in_files else "host_bytes"] = report["bytes"]
    assert estimated == {"gpu_bytes": weights + own * (not gradients), **away}


def test_budgets_and_presets():
    model = torch.nn.Sequential(*(torch.nn.Linear(100, 100, bias=False) for _ in range(3)))
    each, rest = 80_004, 3 * 80_000
    assert estimate(model, CPUAdam)["host_bytes"] == 3 * each
    assert estimate(model, offload="auto")["host_bytes"] == 0
    split = estimate(model, offload={"gpu_state_bytes": 2.5 * each})
    assert (split["gpu_bytes"], split["host_bytes"]) == (rest + 2 * each, each)
    assert estimate(model.requires_grad_(False))["gpu_bytes"] == rest / 2


@pytest.mark.parametrize("build", [Tied, Adapted], ids=lambda each: each.__name__)
def test_the_host_of_a_run_with_its_weights_there(build):
    estimated = estimate(model := build().bfloat16(), weights=" Host", state_dtype="int8")
    assert estimate(offload_weights(model, "cpu"), state_dtype="int8") == estimated
    weights, gradients, report = run(model, FusedAdamW, state_dtype="int8")
    assert estimated["host_bytes"] == weights + gradients + report["bytes"]


@pytest.mark.cuda
@pytest.mark.parametrize("gpu_bytes", [0, None])
def test_the_gpu_of_a_run_with_its_weights_on_the_host(gpu_bytes):
    model = Net("non-reentrant", width=2048, depth=40).bfloat16()
    offload_weights(model, gpu_bytes=gpu_bytes)
    optimizer = FusedAdamW(model.parameters(), state_dtype="int8", stochastic_rounding=True)
    train(Net().cuda(), torch.optim.SGD([torch.ones(1)]), "cuda", steps=1)  # cuBLAS's workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    train(model, optimizer, "cuda", steps=2)
    peak, estimated = torch.cuda.max_memory_allocated() - before, estimate(model)["gpu_bytes"]
    # torch does not count what the copies under way hold, which is up to 300 MB here.
    assert estimated - 4e8 < peak <= estimated


@pytest.mark.parametrize(
    ("arguments", "options", "error", "match"),
    [
        ([[torch.ones(1)]], {}, TypeError, "the model itself"),
        ([Net(), torch.optim.AdamW], {}, TypeError, "one of fused_optim's"),
        ([Net(), "adamx"], {}, ValueError, "choose from"),
        ([Net()], {"weights": "disk"}, ValueError, "'gpu' or 'host'"),
        ([Net()], {"state_dtyp": "int8"}, TypeError, "state_dtyp"),
        ([Net()], {"offload": "weights"}, ValueError, "Invalid offload"),
    ],
)
def test_bad_arguments(arguments, options, error, match):
    with pytest.raises(error, match=match):
        estimate(*arguments, **options)


@pytest.fixture
def command(monkeypatch, capsys):
    """Gives each way's GPU, host and disk gigabytes, and its line."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["estimate", *map(str, arguments)])
        main()
        rows = re.findall(r"^ +([\d.]+) +([\d.]+) +([\d.]+)  (.*)", capsys.readouterr().out, re.M)
        return [(*map(float, figures), line) for *figures, line in rows]

    return call


def test_the_command_lists_what_fits_from_the_fastest(command):
    ways = command("8b", "--gpu", "24 GB", "--host", "66gb")
    line = "FusedAdamW(model.parameters(), state_dtype='bfloat16', offload='gradients')"
    assert ways[0] == (16.0, 64.0, 0.0, line)
    assert all(gpu <= 24 and host <= 66 for gpu, host, *_ in ways)
    streams = [line.startswith("offload_weights(model); ") for *_, line in ways]
    assert streams == sorted(streams)
    assert streams[-1]
    assert command("1B", "--gpu", "80GiB")[0] == (14.0, 0.0, 0.0, "FusedAdamW(model.parameters())")
    assert all(disk > 0 for _, _, disk, _ in command("14B", "--gpu", "12GB", "--host", "60GB"))


@pytest.mark.parametrize("options", [[], ["--optimizer", "Muon"], ["--dtype", "Float16"]])
def test_each_line_runs_as_it_is_printed(command, options):
    ways = command("100M", "--gpu", "80GB", "--host", "80GB", *options)
    assert len(ways) >= 12
    for *_, line in ways:
        names = vars(fused_optim) | {
            "model": Net().to(torch.float16 if "Float16" in options else torch.bfloat16)
        }
        names["offload_weights"] = lambda model: offload_weights(model, "cpu")
        exec(re.sub(r"(Fused\w+\()", r"optimizer = \1", line), names)
        train(names["model"], names["optimizer"], "cpu", steps=1, micro_batches=1)
        assert names["optimizer"].state


@pytest.mark.parametrize("name", [*fused_optim.extras.__all__, "CPUAdam"])
def test_the_command_takes_every_class(command, name):
    [(gpu, host, _, line), *_] = command("1B", "--gpu", "80GB", "--optimizer", name)
    assert line.startswith(f"{name}(")
    assert gpu >= 4
    assert (host > 0) == ("offload" in line) == (name == "CPUAdam")


@pytest.mark.parametrize(("count", "gpu"), [("32B", "12GB"), ("70B", "16GB")])
def test_a_large_count_has_as_many_blocks_as_a_real_model(command, count, gpu):
    assert command(count, "--gpu", gpu, "--host", "2TB")[0][3].startswith("offload_weights")


@pytest.mark.filterwarnings("ignore")
def test_the_command_reads_a_hugging_face_folder(command, tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    assert command(tmp_path, "--gpu", "1TB")[0][0] == pytest.approx(14 * 6.738, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        (["8B", "--gpu", "24"], "--gpu needs a size with its unit"),
        (["8B", "--gpu", "big"], "Invalid --gpu"),
        (["8", "--gpu", "24GB"], "needs its unit"),
        (["8B", "--gpu", "24GB", "--optimizer", "adamx"], "choose from"),
        (["400B", "--gpu", "24GB", "--host", "64GB"], "GPU and 1600.0 GB on the host"),
        (["./absent", "--gpu", "24GB"], "neither a count such as 8B nor"),
    ],
)
def test_the_command_says_what_is_wrong(command, capsys, arguments, match):
    with pytest.raises(SystemExit):
        command(*arguments)
    assert match in capsys.readouterr().err


def test_the_name_is_the_function_and_the_command():
    assert callable(fused_optim.estimate)
    result = python("-W", "error", "-m", "fused_optim.estimate", "1B", "--gpu", "24GB")
    assert "Activations are extra" in result.stdout
