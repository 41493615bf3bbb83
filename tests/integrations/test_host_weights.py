"""A model with its weights on the host, in the frameworks that would move it to the GPU."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from fused_optim import FusedAdamW, offload_weights
from fused_optim.integrations.transformers import ema_weights
from harness import assert_same
from streamed import Tied, batch
from trainers import ROWS, llama, logged, trained, trainer_of, weights_of

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]
TINY = {"vocab_size": 67, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "llama": {"intermediate_size": 96, "tie_word_embeddings": True},
    "gpt2": {},
    "gemma2": {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32},
    "mixtral": {"intermediate_size": 96, "num_key_value_heads": 2, "num_local_experts": 4},
    "mamba": {},
    "t5": {"d_ff": 96, "d_kv": 32, "decoder_start_token_id": 0, "num_decoder_layers": 2},
}


def updates_before_forward(model, gate):
    """A list that gets the number of updated blocks each time that the model's forward begins."""
    seen = []
    model.register_forward_pre_hook(lambda *_: seen.append(gate.updated))
    return seen


def assert_follows(ours, stock, tolerance=2e-6):
    assert all(param.is_cpu for param in ours.model.parameters())
    for key in ("grad_norm", "loss", "eval_loss", "learning_rate"):
        torch.testing.assert_close(logged(ours, key), logged(stock, key), rtol=1e-4, atol=0)
    weights = weights_of(ours), weights_of(stock)
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance, check_device=False)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True},
    ],
    ids=["plain", "checkpointed", "reentrant", "evaluated"],
)
def test_attach_follows_the_stock_trainer(tmp_path, device, gate, arguments):
    (stock := trainer_of(tmp_path / "stock", device, **arguments)).train()
    model = offload_weights(llama(), device)
    assert_follows(trained(trainer_of(tmp_path / "ours", device, model, **arguments)), stock)


def test_nothing_in_the_trainer_waits_for_the_step(tmp_path, device, gate):
    seen = updates_before_forward(model := offload_weights(llama(), device), gate)
    trained(trainer_of(tmp_path, device, model, save_strategy="no"))
    # The first step makes the state, and is not hidden. The model has four blocks.
    assert seen == [0, 0, 0, 0, 0, 4, 4, 8]


def test_the_stock_trainer_takes_such_a_model_too(tmp_path, device):
    (stock := trainer_of(tmp_path / "stock", device)).train()
    (ours := trainer_of(tmp_path / "ours", device, offload_weights(llama(), device))).train()
    assert_follows(ours, stock)


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "bf16"), *(pytest.param("cuda", p, marks=pytest.mark.cuda) for p in ("bf16", "fp16"))],
)
def test_under_mixed_precision(tmp_path, device, precision):
    models = offload_weights(llama(), device), llama()
    ours, resident = (trained(trainer_of(tmp_path, device, m, **{precision: True})) for m in models)
    assert_follows(ours, resident)
    ours.accelerator.unwrap_model(ours.model, keep_fp32_wrapper=False)
    assert ours.model(ROWS[:2]).logits.device.type == device


def test_a_run_is_stopped_and_resumed(tmp_path, device):
    def run(checkpoint=None):
        model = offload_weights(llama(torch.bfloat16), device)
        trainer = trainer_of(tmp_path, device, model, optim="adamw_8bit")
        return trained(trainer, checkpoint, ema_decay=0.5)

    unbroken, resumed = run(), run(tmp_path / "checkpoint-2")
    assert_same(weights_of(resumed), weights_of(unbroken))
    with ema_weights(resumed):
        averaged = resumed.evaluate()["eval_loss"]
    assert averaged != resumed.evaluate()["eval_loss"] == unbroken.evaluate()["eval_loss"]


@pytest.mark.parametrize("adapters_come", ["before", "after"])
def test_lora(tmp_path, device, adapters_come):
    peft = pytest.importorskip("peft")

    def adapted(model):
        config = peft.LoraConfig(r=4, target_modules="all-linear", modules_to_save=["lm_head"])
        return peft.get_peft_model(model, config)

    (stock := trainer_of(tmp_path, device, adapted(llama()), gradient_checkpointing=True)).train()
    if adapters_come == "before":
        model = offload_weights(adapted(llama()), device)
    else:
        model = adapted(offload_weights(llama(), device))
    assert_follows(trained(trainer_of(tmp_path, device, model, gradient_checkpointing=True)), stock)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_train_generate_and_are_saved(tmp_path, device, name):
    config = transformers.AutoConfig.for_model(name, **TINY, **ARCHITECTURES[name])
    auto = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    results, rows = [], ROWS[:2].to(device)
    for place in (offload_weights, torch.nn.Module.to):
        torch.manual_seed(0)
        model = place(auto.from_config(config), device).train()
        model.gradient_checkpointing_enable()
        optimizer = FusedAdamW(model.parameters(), eps=1e-3)
        for _ in range(2):
            model(rows, labels=rows).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(tmp_path)
        generated = model.eval().generate(rows, max_new_tokens=3, do_sample=False, pad_token_id=0)
        results.append((auto.from_pretrained(tmp_path).state_dict(), generated))
    torch.testing.assert_close(*results)


def test_lightning(tmp_path, device, gate):
    lightning = pytest.importorskip("lightning")
    from fused_optim.integrations.lightning import FusedStep

    class Module(lightning.LightningModule):
        def __init__(self, place):
            super().__init__()
            torch.manual_seed(0)
            self.network = Tied("non-reentrant")
            place(self)

        def training_step(self, words):
            return self.network(words)

        def configure_optimizers(self):
            return FusedAdamW(self.parameters(), lr=0.01, eps=1e-3)

    def fit(place, epochs, checkpoint=None):
        trainer = lightning.Trainer(
            **{"accelerator": device, "devices": 1, "barebones": True, "max_epochs": epochs},
            **{"gradient_clip_val": 0.1, "accumulate_grad_batches": 2, "callbacks": [FusedStep()]},
            plugins=[lightning.fabric.plugins.environments.LightningEnvironment()],
        )
        data = torch.utils.data.DataLoader([batch("cpu", seed) for seed in range(4)], None)
        trainer.fit(Module(place), data, ckpt_path=checkpoint)
        return trainer

    seen = []

    def on_the_host(module):
        nonlocal seen
        seen = updates_before_forward(offload_weights(module, device).network, gate)

    fit(on_the_host, 1).save_checkpoint(path := tmp_path / "half.ckpt")
    resumed, resident = fit(on_the_host, 2, path), fit(lambda _: None, 2)
    assert_same(resumed.model.state_dict(), resident.model.state_dict())
    assert [count - seen[0] for count in seen] == [0, 0, 0, 6]


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_computes_its_own_head_on_the_device(device, tmp_path, kind, has_adapters):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    from integrations.test_trainer_subclasses import TEXTS, USUAL, tokenizer

    def run(prepare):
        model, heads = prepare(llama()), []
        columns = {"prompt": TEXTS[:16], "chosen": TEXTS[16:32], "rejected": TEXTS[32:48]}
        columns = {key: [f"{text} " for text in texts] for key, texts in columns.items()}
        model.model.register_forward_hook(lambda *_: heads.append(type(model.lm_head.weight)))
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            *[prepare(llama())] * (kind == "DPO" and not has_adapters),
            args=getattr(trl, f"{kind}Config")(tmp_path, **USUAL | {"use_cpu": device == "cpu"}),
            train_dataset=datasets.Dataset.from_dict(columns if kind == "DPO" else {"text": TEXTS}),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if has_adapters else None,
        )
        return trained(trainer), heads

    (ours, heads), (stock, _) = (
        run(lambda m: offload_weights(m, device)),
        run(lambda m: m.to(device)),
    )
    assert heads
    assert torch.nn.Parameter not in heads
    assert_follows(ours, stock)
