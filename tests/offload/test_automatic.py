"""offload="auto": on an imagined GPU whose memory the tests set, and on a real one under a cap."""

import copy
import logging
import pickle
import types

import pytest
import torch

from fused_optim import FusedAdamW, Offload
from fused_optim._offload.budget import Budget
from fused_optim._optimizers.base import core_of
from fused_optim._options.tables import Tables
from fused_optim._runtime import meminfo
from fused_optim._state import gpu_room
from harness import KINDS, assert_same, clones, parameters, params_of, python, step_together

SHAPES = [(100, 125)] * 10
EACH = 100_004  # the bytes of AdamW's state for one of those


@pytest.fixture
def gpu(monkeypatch, cpu_offloads):
    """The CPU as a GPU of 2 MB, of which the last 100 kB are always left free."""
    memory = types.SimpleNamespace(peak=0, now=0)
    monkeypatch.setattr(gpu_room, "can_measure", lambda device: True)
    monkeypatch.setattr(gpu_room, "capacity", lambda device: 2_000_000)
    monkeypatch.setattr(gpu_room, "peak_and_now", lambda device: (memory.peak, memory.now))
    monkeypatch.setattr(gpu_room, "forget_peak", lambda _: vars(memory).update(peak=memory.now))
    return memory


def staying(optimizer):
    """How many parameters' state is on the GPU."""
    grants = core_of(optimizer).placement._grants
    return sum(grants[id(param)][1] > 0 for param in optimizer.state)


@pytest.mark.parametrize(
    ("peak", "now", "kept"),
    [(500_000, 500_000, 10), (1_450_000, 1_450_000, 4), (1_450_000, 950_000, 1), (2e6, 0, 0)],
)
def test_it_keeps_what_fits_with_room_to_spare_and_says_so(gpu, caplog, peak, now, kept):
    gpu.peak, gpu.now = peak, now
    params = parameters(shapes=SHAPES)
    ours, resident = FusedAdamW(params, offload=" Auto"), FusedAdamW(clones(params))
    with caplog.at_level(logging.INFO, "fused_optim"):
        step_together(ours, resident, steps=3)
    assert_same(ours, resident)
    assert staying(ours) == kept
    [record] = caplog.records
    assert record.levelname == ("INFO" if kept == 10 else "WARNING")
    assert (core_of(ours).placement.locations is None) == (kept == 10)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("gradients", [False, True])
def test_every_optimizer_takes_it(gpu, kind, gradients):
    gpu.peak = gpu.now = 1_750_000
    params, where = parameters(shapes=SHAPES), {"gpu_state_bytes": "auto", "gradients": gradients}
    ours, resident = (
        kind.cls(params, **kind.options, offload=where),
        kind.cls(clones(params), **kind.options),
    )
    step_together(ours, resident, steps=2)
    torch.testing.assert_close(params, params_of(resident))
    assert core_of(pickle.loads(pickle.dumps(ours))).placement.offload == Offload(**where)


def test_loaded_state_waits_on_the_host_until_a_step_has_seen_the_peak(gpu):
    step_together(resident := FusedAdamW(params := parameters(shapes=SHAPES)))
    ours = FusedAdamW(clones(params), offload="auto")
    ours.load_state_dict(resident.state_dict())
    assert staying(ours) == 0
    gpu.peak = gpu.now = 1_250_000
    step_together(ours, resident)
    assert staying(ours) == 6
    assert_same(ours, resident)


def test_what_the_host_cannot_hold_stays(gpu, monkeypatch):
    monkeypatch.setattr(meminfo, "free_bytes", lambda: 3.5 * EACH / 0.8)
    gpu.peak = gpu.now = 1_900_000
    step_together(ours := FusedAdamW(parameters(shapes=SHAPES), offload="auto"))
    assert staying(ours) == 6


def test_a_new_group_is_measured_for(gpu):
    gpu.peak = gpu.now = 1_150_000
    first, *rest = parameters(shapes=SHAPES)
    step_together(ours := FusedAdamW([first], offload="auto"))
    ours.add_param_group({"params": rest})
    gpu.peak = gpu.now = 1_350_000 + EACH
    step_together(ours)
    assert staying(ours) == 5


def test_stepping_in_backward_waits_for_a_whole_pass(gpu):
    ours, kept = FusedAdamW(params := parameters(shapes=SHAPES), offload="auto"), []
    for _ in range(2):
        with ours.step_in_backward():
            sum(param.sum() for param in params).backward()
        gpu.peak = gpu.now = 1_450_000
        kept.append(staying(ours))
    assert kept == [0, 4]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.slow
@pytest.mark.parametrize("resumes", [False, True])
def test_attach_makes_room_before_a_longer_batch(gpu, tmp_path, resumes):
    pytest.importorskip("transformers")
    from fused_optim.integrations.transformers import optimizer_of
    from trainers import ROWS, llama, trained, trainer_of, weights_of

    def make(folder):
        trainer = trainer_of(tmp_path / folder, max_steps=6, gradient_accumulation_steps=1)
        batches = [ROWS.flatten()[:length] for length in (4, 4, 6, 15, 4, 15)]
        loader = torch.utils.data.DataLoader([{"input_ids": b, "labels": b} for b in batches])
        trainer.get_train_dataloader = lambda: loader
        return trainer

    def use_memory(model, args, inputs):
        """A token needs 100 kB, so the longest batch leaves room for only a part of the state."""
        held = sum(core_of(optimizer_of(ours)).placement._held(Tables.of(ours.optimizer)).values())
        needs.append(held + 100_000 * inputs["input_ids"].numel())
        gpu.peak, gpu.now = max(gpu.peak, needs[-1]), 0

    resident, needs = trained(make("resident"), offload=None), []
    (ours := make("ours")).model.register_forward_pre_hook(use_memory, with_kwargs=True)
    trained(ours, tmp_path / "resident/checkpoint-2" if resumes else None)
    assert max(needs) <= 1_700_000 < 1_500_000 + 8 * sum(p.numel() for p in llama().parameters())
    assert needs[-1] > 1_600_000  # the state that fits has returned
    assert_same(weights_of(ours), weights_of(resident))


@pytest.mark.slow
def test_a_batch_beside_gradients_is_compared_only_with_its_like(gpu, monkeypatch):
    pytest.importorskip("transformers")
    from fused_optim.integrations._trainer.batches import Batches

    [param], growths = parameters(shapes=[(4,)]), []
    monkeypatch.setattr(Budget, "announce_batch", lambda _, growth, held: growths.append(growth))
    batches = Batches(FusedAdamW([param], offload="auto"))
    for size, gradient in (2, None), (4, param), (8, None), (8, param), (8, None):
        param.grad = None if gradient is None else torch.ones(4)
        batches.announce({"input_ids": torch.ones(size)})
    assert growths == [1, 1, 2, 2, 1]


UNDER_A_CAP = """
import gc, tempfile, torch, transformers
from fused_optim.integrations.transformers import attach

def run(lengths, cap=None, checkpoint=None, folder=tempfile.mkdtemp(), **options):
    gc.collect(); torch.cuda.empty_cache(); torch.cuda.reset_peak_memory_stats()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(cap / total if cap else 1.0)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=8, num_attention_heads=8,
        vocab_size=8192, use_cache=False,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    arguments = transformers.TrainingArguments(
        folder, max_steps=len(lengths) // 2, gradient_accumulation_steps=2, disable_tqdm=True,
        save_steps=2, save_strategy="steps" if options.pop("saves", False) else "no",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[0])
    rows = [row for length in lengths for row in torch.randint(8192, (2, length))]
    batches = torch.utils.data.DataLoader([{"input_ids": r, "labels": r} for r in rows], 2)
    trainer.get_train_dataloader = lambda: batches
    if options.pop("attached", True):
        attach(trainer, **options)
    try:
        loss = trainer.train(checkpoint and f"{folder}/{checkpoint}").training_loss
    except torch.OutOfMemoryError:
        return None, None
    held = getattr(trainer.optimizer.optimizer, "memory_report", dict)().get("by_device")
    return loss, held

lengths = [64, 96, 64, 128, 80, 1536, 64, 512, 2048, 256, 64, 2048, 2048, 2048]
run(lengths, attached=False)
cap, stock = torch.cuda.max_memory_allocated(), None
while stock is None:  # the tightest cap under which the stock Trainer fits
    stock, _ = run(lengths, cap := int(1.04 * cap), attached=False)
roomy, all_there = run(lengths)
resident, _ = run(lengths, cap, offload=None)
auto, held = run(lengths, cap, saves=True)
resumed, _ = run(lengths, cap, "checkpoint-2")
print(dict(cap=cap, stock=stock, roomy=roomy, resident=resident, auto=auto, resumed=resumed), held)
assert stock and auto and resumed and resident is None
assert abs(auto - roomy) < 1e-3 and "cpu" in held and list(all_there) == ["cuda:0"]
"""


@pytest.mark.cuda
@pytest.mark.slow
def test_a_run_that_fitted_under_a_cap_still_fits_when_attached():
    pytest.importorskip("transformers")
    print(python("-c", UNDER_A_CAP).stdout.splitlines()[-1])


@pytest.mark.cuda
def test_on_a_gpu_with_room_all_state_stays_and_can_be_captured():
    params = parameters("cuda", shapes=SHAPES)
    ours, resident = FusedAdamW(params, offload="auto"), FusedAdamW(clones(params))
    step_together(ours, resident)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    graph.replay()
    resident.step()
    assert_same(copy.deepcopy(ours), resident)
    assert ours.memory_report()["by_memory"].keys() == {"device"}
