"""Fine-tunes distilgpt2 on a text file with Hugging Face's Trainer, and FusedAdam or CPUAdam."""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from corpus import decode, python_reference
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import fused_optim

Example = dict[str, torch.Tensor]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--optimizer", choices=["FusedAdam", "CPUAdam"], default="FusedAdam")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="save the model there")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.context - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --context at least 2")
    try:
        data = python_reference() if arguments.text is None else arguments.text.read_bytes()
        arguments.tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        tokens = arguments.tokenizer(decode(data), verbose=False)["input_ids"]
        arguments.examples = cut_into_examples(tokens, arguments.context)
    except (OSError, ValueError) as error:
        parser.error(f"cannot train {arguments.model} on {arguments.text}: {error}")
    return arguments


def cut_into_examples(tokens: list[int], context: int) -> list[Example]:
    if len(tokens) < 2 * context:
        raise ValueError(f"it has {len(tokens)} tokens, and needs at least {2 * context}")
    rows = torch.tensor(tokens).unfold(0, context, context)
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    arguments = parse_arguments()
    held_out = min(16, -(-len(arguments.examples) // 10))
    name = fused_optim.device.get_device_name()
    with tempfile.TemporaryDirectory() as scratch:
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(arguments.model),
            TrainingArguments(
                scratch,
                max_steps=arguments.steps,
                per_device_train_batch_size=arguments.batch,
                weight_decay=0.01,
                max_grad_norm=0,  # the optimizer clips, without a pass of its own
                use_cpu=name == "cpu",
                dataloader_pin_memory=name != "cpu",
                save_strategy="no",
            ),
            train_dataset=arguments.examples[:-held_out],
            eval_dataset=arguments.examples[-held_out:],
            processing_class=arguments.tokenizer,
            data_collator=torch.utils.data.default_collate,
            # The Trainer does not pass its own learning_rate to such a class.
            optimizer_cls_and_kwargs=(
                getattr(fused_optim, arguments.optimizer),
                {"lr": 1e-4, "max_grad_norm": 1.0},
            ),
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
        if arguments.output:
            trainer.save_model(arguments.output)
    print(f"Held-out perplexity on {name}: {math.exp(before):.1f} to {math.exp(after):.1f}")


if __name__ == "__main__":
    main()
