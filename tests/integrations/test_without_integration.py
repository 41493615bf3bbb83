"""Frameworks that are given only our classes train, resume, and end as the unbroken run does."""

import functools
import importlib.util

import pytest
import torch

from fused_optim import CPUAdamW, FusedAdamW, FusedLAMB, FusedLion, GradScaler
from fused_optim.compat import apex
from harness import ROOT, assert_same, snapshot, torchrun
from models import Network, batches

# The frameworks warn about themselves and about each other.
pytestmark = pytest.mark.filterwarnings("ignore")

MAKERS = {
    "adamw": (FusedAdamW, {"lr": 1e-3}),
    "offloaded": (CPUAdamW, {"lr": 1e-3, "offload_compute": "gpu"}),
    "lamb-int8": (FusedLAMB, {"lr": 1e-3, "state_dtype": torch.int8}),
    "offloaded-lamb": (FusedLAMB, {"lr": 1e-3, "offload": {"compute": "cpu"}}),
    "offloaded-gradients": (FusedAdamW, {"lr": 1e-3, "offload": "gradients"}),
    "lion": (FusedLion, {"lr": 1e-4, "state_dtype": "bfloat16"}),
}


@pytest.fixture(params=MAKERS)
def make(request, offloading):
    cls, options = MAKERS[request.param]
    return functools.partial(cls, **options)


def assert_on_the_host_if_offloaded(optimizer):
    if isinstance(optimizer, CPUAdamW) or optimizer.memory_report()["staging_bytes"]:
        assert optimizer.memory_report()["by_device"].keys() == {"cpu"}


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_hugging_faces_trainer(make, device, dtype, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=80, n_embd=64, n_layer=1, n_head=2, n_positions=8)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(80, (32, 8))]

    def run(checkpoint):
        torch.manual_seed(0)
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config).to(dtype),
            transformers.TrainingArguments(
                tmp_path,
                max_steps=4,
                save_steps=2,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=2,
                weight_decay=0.1,
                use_cpu=device == "cpu",
                disable_tqdm=True,
            ),
            train_dataset=data,
            optimizer_cls_and_kwargs=(make.func, {**make.keywords, "master_weights": True}),
        )
        trainer.train(checkpoint)
        return trainer.optimizer.optimizer

    unbroken, resumed = run(None), run(str(tmp_path / "checkpoint-2"))
    assert all(entry["step"] == 4 for entry in resumed.state.values())
    assert_same(resumed, unbroken)
    assert_on_the_host_if_offloaded(resumed)


@pytest.mark.usefixtures("fresh_accelerate")
def test_accelerate(make, device, tmp_path):
    from accelerate import Accelerator

    def run(first, last, resume):
        torch.manual_seed(0)
        accelerator = Accelerator(cpu=device == "cpu", mixed_precision="bf16")
        model = Network()
        model, optimizer = accelerator.prepare(model, make(model.parameters()))
        if resume:
            accelerator.load_state(tmp_path)
        for batch in batches(4)[first:last]:
            accelerator.backward(model(batch))
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return optimizer.optimizer

    unbroken, _, resumed = run(0, 4, False), run(0, 2, False), run(2, 4, True)
    assert_same(resumed, unbroken)
    assert_on_the_host_if_offloaded(resumed)


def test_lightning(make, device, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch):
            return self.network(batch)

        def configure_optimizers(self):
            optimizer = make(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        def on_train_batch_end(self, *_):
            assert_on_the_host_if_offloaded(self.trainer.optimizers[0])

    def run(epochs, checkpoint=None):
        torch.manual_seed(0)
        trainer = lightning.Trainer(
            accelerator=device,
            devices=1,
            precision="bf16-mixed",
            gradient_clip_val=0.1,
            max_epochs=epochs,
            barebones=True,
            plugins=lightning.fabric.plugins.environments.LightningEnvironment(),
        )
        trainer.fit(Module(), torch.utils.data.DataLoader(batches(2)), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return snapshot(trainer.optimizers[0])

    unbroken, _, resumed = run(2), run(1), run(2, tmp_path / "last.ckpt")
    assert resumed["state"][1]["step"] == 4
    assert_same(resumed, unbroken)


def test_fabrics_wrapper_shows_the_optimizers_own_results():
    lightning = pytest.importorskip("lightning")
    environment = lightning.fabric.plugins.environments.LightningEnvironment()
    fabric, model = lightning.Fabric(accelerator="cpu", plugins=environment), Network()
    wrapper = fabric.setup_optimizers(optimizer := FusedLAMB(model.parameters()))
    scaler = GradScaler("cpu")
    scaler.scale(model(batches(1)[0])).backward()
    scaler.step(wrapper)
    assert wrapper.grad_norm is optimizer.grad_norm
    assert 0 < wrapper.grad_norm < 1000
    assert len(wrapper.trust_ratios()) == 9


@pytest.mark.parametrize("cls", [FusedLAMB, apex.FusedAdam])
def test_fabrics_wrapper_keeps_no_groups_of_its_own(cls):
    lightning = pytest.importorskip("lightning")
    environment = lightning.fabric.plugins.environments.LightningEnvironment()
    fabric, model = lightning.Fabric(accelerator="cpu", plugins=environment), Network()
    wrapper = fabric.setup_optimizers(optimizer := cls(model.layers.parameters(), lr=0.1))
    wrapper.add_param_group({"params": [model.embedding.weight]})
    wrapper.load_state_dict(wrapper.state_dict())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(wrapper, 0.5)
    model(batches(1)[0]).backward()
    wrapper.step()
    scheduler.step()
    assert wrapper.param_groups is optimizer.param_groups
    assert [group["lr"] for group in optimizer.param_groups] == [0.05, 0.05]


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_deepspeeds_engine(device, tmp_path):
    script = ROOT / "tests/support/deepspeed_ranks.py"
    if device == "cpu":
        torchrun(2, script, tmp_path, DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    else:
        torchrun(1, script, tmp_path)
