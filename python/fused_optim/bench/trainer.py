"""Times clipping and the step within whole iterations, in a Hugging Face Trainer and in a loop."""

import argparse
import dataclasses
import functools
import gc
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from .. import FusedAdamW, extras
from .._runtime import machine
from . import _models, _peers, _report
from ._offload_peers import is_installed
from ._results import Results, add_json_option
from ._timing import Timing

_WARM_UPS, _CONTEXT, _LR = 3, 2048, 1e-4
_LORA = "LoRA on Llama 3 8B"


@dataclasses.dataclass
class _Clock:
    """The times at which each backward pass and each step had ended on the GPU."""

    backwards: list[float] = dataclasses.field(default_factory=list)
    steps: list[float] = dataclasses.field(default_factory=list)

    def step(self) -> Timing:
        return _between(self.backwards, self.steps)

    def iteration(self) -> Timing:
        return _between(self.steps[:-1], self.steps[1:])


def _now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def _between(starts: list[float], ends: list[float]) -> Timing:
    spans = [end - start for start, end in zip(starts, ends, strict=True)]
    return Timing.of(spans[_WARM_UPS:])


def _lora() -> Module:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model: Module = get_peft_model(_models.llama(_models.LLAMA_8B, torch.bfloat16), config)
    return model


# How to make each model, and the sequences in its batch.
_WORKLOADS: dict[str, tuple[Callable[[], Module], int]] = {
    _LORA: (_lora, 1),
    "Llama 3.2 1B": (functools.partial(_models.llama, _models.LLAMA_1B, torch.float32), 4),
}


# The originals of the classes in `extras`, each with a rate that suits adapters.
_PUBLISHED = {
    "prodigyopt:Prodigy": 1.0,
    "prodigyplus:ProdigyPlusScheduleFree": 1.0,
    "schedulefree:AdamWScheduleFree": _LR,
    "came_pytorch:CAME": _LR,
}


def _in_a_loop(model: Module, batches: Tensor, is_ours: bool, original: str = "") -> _Clock:
    params, clock = [param for param in model.parameters() if param.requires_grad], _Clock()
    options = {"max_grad_norm": 1.0} if is_ours else {}
    if original:
        path = f"{extras.__name__}:{original.partition(':')[2]}" if is_ours else original
        optimizer = _peers.published(path, params, lr=_PUBLISHED[original], **options)
    else:
        make: Any = FusedAdamW if is_ours else functools.partial(torch.optim.AdamW, fused=True)
        optimizer = make(params, _LR, **options)
    for tokens in batches.cuda():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        clock.backwards.append(_now())
        if not is_ours:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        clock.steps.append(_now())
        optimizer.zero_grad()
    return clock


def _in_a_trainer(model: Module, batches: Tensor, is_ours: bool) -> _Clock:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from ..integrations.transformers import attach

    clock = _Clock()

    class Timed(Trainer):  # type: ignore[misc]
        def floating_point_ops(self, inputs: Any) -> Any:
            """Counting these is the last thing that the Trainer does before it clips."""
            count = super().floating_point_ops(inputs)
            clock.backwards.append(_now())
            return count

        def _get_learning_rate(self) -> Any:
            """This is the first thing after the step. A callback there would see the gradients."""
            clock.steps.append(_now())
            return super()._get_learning_rate()

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=len(batches),
            per_device_train_batch_size=batches.shape[1],
            learning_rate=_LR,
            weight_decay=0.01,
            bf16=True,
            optim="adamw_torch_fused",
            save_strategy="no",
            disable_tqdm=True,
        )
        examples = [{"input_ids": row, "labels": row} for row in batches.flatten(0, 1)]
        trainer = Timed(model, arguments, train_dataset=examples)
        trainer.remove_callback(PrinterCallback)
        if is_ours:
            attach(trainer)
        trainer.train()
    return clock


def _table(name: str, peer: str, runs: dict[str, Callable[..., _Clock]], repeats: int) -> str:
    make, sequences = _WORKLOADS[name]
    batches = torch.randint(_models.VOCABULARY, (_WARM_UPS + repeats + 1, sequences, _CONTEXT))
    lines = [[f"{name}, ms", peer, "ours", "speed-up"]]
    for place, run in tqdm(runs.items(), leave=False):
        clocks = []
        for is_ours in (False, True):
            gc.collect()
            clocks.append(run(make(), batches, is_ours))
        for part, measure in ("clip + step", _Clock.step), ("iteration", _Clock.iteration):
            theirs, ours = map(measure, clocks)
            lines.append(
                [f"{place}: {part}", str(theirs), str(ours), _report.speedup(theirs.ms, ours.ms)]
            )
    return _report.markdown(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m fused_optim.bench.trainer", description=__doc__)
    parser.add_argument("--repeats", type=int, default=12, help="timed iterations of each")
    add_json_option(parser)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if torch.cuda.device_count() != 1:
        parser.error("torch must see exactly one GPU; choose it with CUDA_VISIBLE_DEVICES")
    if not all(map(is_installed, ("transformers", "accelerate", "peft"))):
        parser.error("it needs the models: pip install transformers accelerate peft")
    hardware = machine.describe(torch.device("cuda", 0))
    results = Results(hardware, f"`--repeats {arguments.repeats}`", arguments.json)
    packages = ["transformers", "peft", *(path.partition(":")[0] for path in _PUBLISHED)]
    adamw: dict[str, Callable[..., _Clock]] = {"loop": _in_a_loop, "Trainer": _in_a_trainer}
    for key, name in zip(("lora8b", "llama1b"), _WORKLOADS, strict=True):
        results.add(
            f"trainer/{key}", _table(name, "torch fused", adamw, arguments.repeats), packages
        )
    published: dict[str, Callable[..., _Clock]] = {
        path.partition(":")[2]: functools.partial(_in_a_loop, original=path)
        for path in _PUBLISHED
        if is_installed(path.partition(":")[0])
    }
    if published:
        table = _table(_LORA, "the original", published, arguments.repeats)
        results.add("trainer/published", table, packages)


if __name__ == "__main__":
    main()
