"""A Hugging Face Trainer that takes a fraction of a second to run."""

import torch
import transformers

from fused_optim.integrations.transformers import attach

# None of these is a default of the Trainer's or of ours.
ARGUMENTS = {
    "learning_rate": 3e-3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-5,
    "weight_decay": 0.5,
    "max_grad_norm": 0.25,
    "max_steps": 4,
    "warmup_steps": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "logging_steps": 1,
    "save_steps": 2,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
ROWS = torch.randint(67, (64, 8), generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"input_ids": row, "labels": row} for row in ROWS]


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 67}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, attention_bias=True, use_cache=False
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def trainer_of(folder, device="cpu", model=None, cls=transformers.Trainer, **arguments):
    arguments = {**ARGUMENTS, "use_cpu": device == "cpu", **arguments}
    return cls(
        llama() if model is None else model,
        transformers.TrainingArguments(folder, **arguments),
        train_dataset=EXAMPLES,
        eval_dataset=EXAMPLES[:4],
    )


def trained(trainer, checkpoint=None, **options):
    attach(trainer, **options)
    trainer.train(checkpoint and str(checkpoint))
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_follows_the_stock_trainer(make, weights_of=lambda tensor: tensor):
    (stock := make()).train()
    ours = trained(make())
    assert min(logged(stock, "grad_norm")) > ARGUMENTS["max_grad_norm"]
    for key in ("grad_norm", "loss", "learning_rate"):
        torch.testing.assert_close(logged(ours, key), logged(stock, key), rtol=1e-5, atol=0)
    actual, expected = ([weights_of(p) for p in each.model.parameters()] for each in (ours, stock))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)
