"""A Hugging Face Trainer that takes a fraction of a second to run."""

import pytest
import torch
import transformers

from fused_optim.integrations.transformers import attach, optimizer_of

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


def trainer_of(folder, device="cpu", model=None, cls=transformers.Trainer, given=(), **arguments):
    """`given` has further keywords of the Trainer's own."""
    arguments = {**ARGUMENTS, "use_cpu": device == "cpu", **arguments}
    return cls(
        llama() if model is None else model,
        transformers.TrainingArguments(folder, **arguments),
        train_dataset=EXAMPLES,
        eval_dataset=EXAMPLES[:4],
        **dict(given),
    )


def trained(trainer, checkpoint=None, **options):
    attach(trainer, **options)
    trainer.train(checkpoint and str(checkpoint))
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights_of(trainer):
    """The model's, and any others that the optimizer has. A DTensor counts whole."""
    own = [p for group in trainer.optimizer.param_groups for p in group["params"]]
    params = dict.fromkeys([*trainer.model.parameters(), *own])
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in params]


def schedule_of(trainer):
    groups = [(float(g["lr"]), g["weight_decay"]) for g in trainer.optimizer.param_groups]
    return groups, trainer.state.global_step, getattr(trainer.lr_scheduler, "last_epoch", None)


def side_by_side(make, run=lambda trainer: trainer.train(), **options):
    """The stock Trainer and an attached one, after the same run."""
    run(stock := make())
    if hasattr(stock.optimizer, "eval"):  # the Trainer leaves a schedule-free one in training mode
        stock.optimizer.eval()
    attach(ours := make(), **options)
    run(ours)
    assert optimizer_of(ours).state
    assert type(ours).__mro__[1:] == type(stock).__mro__[1:]
    return stock, ours


def assert_follows_the_stock_trainer(make, *run, **options):
    """The weights, the logs and the schedules agree."""
    stock, ours = side_by_side(make, *run, **options)
    assert logged(stock, "loss")
    for key in ("grad_norm", "loss", "eval_loss", "learning_rate", "seen"):
        torch.testing.assert_close(
            logged(ours, key), logged(stock, key), rtol=1e-5, atol=0, equal_nan=True
        )
    torch.testing.assert_close(schedule_of(ours), schedule_of(stock))
    torch.testing.assert_close(weights_of(ours), weights_of(stock), rtol=0, atol=2e-6)
    return stock, ours


def assert_is_refused(trainer, error, message, **options):
    """Before the first update."""
    before = [param.detach().clone() for param in trainer.model.parameters()]
    with pytest.raises(error, match=message):
        trained(trainer, **options)
    assert all(map(torch.equal, before, trainer.model.parameters()))
