"""Fine-tunes distilgpt2 on a text file, with a Hugging Face Trainer and `attach`."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from corpus import add_text_options, read_text
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import fused_optim
from fused_optim.integrations.transformers import attach

DEVICE = fused_optim.device.get_device_name()
Example = dict[str, torch.Tensor]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_text_options(parser)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--optimizer", default="FusedAdam", help="such as CPUAdam or FusedMuon")
    parser.add_argument("--offload-weights", action="store_true", help="keep them on the host")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="save the model there")
    parser.add_argument(
        "--compare", action="store_true", help="stop halfway and resume; then run a stock Trainer"
    )
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.context - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --context at least 2")
    text = read_text(parser, arguments)
    try:
        arguments.tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        tokens = arguments.tokenizer(text, verbose=False)["input_ids"]
        arguments.examples = cut_into_examples(tokens, arguments.context)
    except (OSError, ValueError) as error:
        parser.error(f"cannot train {arguments.model} on {arguments.text}: {error}")
    return arguments


def cut_into_examples(tokens: list[int], context: int) -> list[Example]:
    if len(tokens) < 2 * context:
        raise ValueError(f"it has {len(tokens)} tokens, and needs at least {2 * context}")
    rows = torch.tensor(tokens).unfold(0, context, context)
    return [{"input_ids": row, "labels": row} for row in rows]


class StopHalfway(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= args.max_steps // 2:
            control.should_save = control.should_training_stop = True


def make_trainer(arguments: argparse.Namespace, folder: str, is_stock: bool = False) -> Trainer:
    held_out = min(16, -(-len(arguments.examples) // 10))
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    if arguments.offload_weights and not is_stock:
        fused_optim.offload_weights(model, DEVICE)
    trainer = Trainer(
        model,
        TrainingArguments(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch,
            learning_rate=1e-4,
            weight_decay=0.01,
            use_cpu=DEVICE == "cpu",
            dataloader_pin_memory=DEVICE != "cpu",
            save_strategy="no",
        ),
        train_dataset=arguments.examples[:-held_out],
        eval_dataset=arguments.examples[-held_out:],
        processing_class=arguments.tokenizer,
        data_collator=torch.utils.data.default_collate,
    )
    if not is_stock:
        attach(trainer, arguments.optimizer)
    return trainer


def perplexity(trainer: Trainer) -> str:
    return f"{math.exp(trainer.evaluate()['eval_loss']):.3f}"


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        # Evaluating draws random numbers, so the Trainer that trains is a new one.
        before = perplexity(make_trainer(arguments, folder))
        trainer = make_trainer(arguments, folder)
        if arguments.compare:
            trainer.add_callback(StopHalfway)
            trainer.train()
            trainer = make_trainer(arguments, folder)
        trainer.train(resume_from_checkpoint=arguments.compare)
        after = perplexity(trainer)
        if arguments.output:
            trainer.save_model(arguments.output)
        if arguments.compare:
            (stock := make_trainer(arguments, folder, is_stock=True)).train()
            print(f"Held-out perplexity with the stock Trainer: {perplexity(stock)}")
    print(f"Held-out perplexity on {DEVICE}: {before} to {after}")


if __name__ == "__main__":
    main()
