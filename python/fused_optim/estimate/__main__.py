"""Prints the ways to train a model that fit a GPU and its host, each with what to type."""

import argparse
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._optimizers.base import spec_of
from .._options import sizes
from .._runtime import meminfo
from .._state.smaller import SMALLER, as_typed
from ..integrations._names import optimizer_class
from . import Estimate, estimate

# From the fastest: the keywords of `estimate`, and a heading.
_PLACES: list[tuple[dict[str, Any], str]] = [
    ({}, "All on the GPU"),
    ({"offload": "state"}, "The state in host memory"),
    ({"offload": "gradients"}, "The state and the gradients in host memory"),
    ({"weights": "host"}, "The state, the gradients and the weights in host memory"),
]
_IN_FILES = {"offload": {"state_dir": "FOLDER"}}
_LAST_RESORTS: list[tuple[dict[str, Any], str]] = [
    (
        {"offload": {"gradients": True, "state_dir": "FOLDER"}},
        "The state and the gradients in files",
    ),
    ({"weights": "host", **_IN_FILES}, "The state in files, and the rest in host memory"),
]


class _Way(NamedTuple):
    heading: str
    need: Estimate
    line: str


def main() -> None:
    parser = argparse.ArgumentParser("python -m fused_optim.estimate", description=__doc__)
    parser.add_argument("model", help="a Hugging Face name or folder, or a count such as 8B")
    parser.add_argument("--gpu", help="its memory, such as 24GB; by default this machine's GPU's")
    parser.add_argument("--host", help="its memory, such as 64GiB; by default what is free here")
    parser.add_argument("--optimizer", default="FusedAdamW", help="a name such as adamw or muon")
    dtypes = ["bfloat16", "float16", "float32"]
    parser.add_argument("--dtype", type=str.lower, choices=dtypes, default=dtypes[0])
    arguments = parser.parse_args()
    try:
        gpu, host = _memory("--gpu", arguments.gpu), _memory("--host", arguments.host)
        cls = optimizer_class(arguments.optimizer)
        model = _model(arguments.model).to(getattr(torch, arguments.dtype))
    except (ImportError, OSError, TypeError, ValueError) as error:
        parser.error(str(error))

    count = sum(param.numel() for param in model.parameters())
    kind = "model of a usual shape" if isinstance(model, nn.ModuleDict) else type(model).__name__
    print(f"A {kind} with {count / 1e9:.4g} billion parameters in {arguments.dtype}, all trained,")
    print(f"for a GPU of {gpu / 1e9:.1f} GB and a host of {host / 1e9:.1f} GB.")
    for places in (_PLACES, _LAST_RESORTS):
        tried = list(_ways(model, cls, places))
        ways = [w for w in tried if w.need["gpu_bytes"] <= gpu and w.need["host_bytes"] <= host]
        if ways:
            break
    else:
        least = tried[-1].need
        parser.exit(
            1,
            f"Nothing fits. Even with its weights on the host and its state in files, it needs "
            f"{least['gpu_bytes'] / 1e9:.1f} GB on the GPU and {least['host_bytes'] / 1e9:.1f} GB "
            "on the host. Shard it over several machines, or train adapters.\n",
        )
    print("The fastest group is first, and in each group the most exact format.")
    for at, (heading, need, line) in enumerate(ways):
        if at == 0 or heading != ways[at - 1].heading:
            print(f"\n{heading}:\n  GPU GB  host GB  disk GB")
        figures = need["gpu_bytes"], need["host_bytes"], need["file_bytes"]
        print(*(f"{size / 1e9:8.1f}" for size in figures), "", line)
    print("\nActivations are extra, as are the buffers of `offload`. They must fit on the GPU too.")
    if any("int4" in way.line for way in ways):
        print("4-bit state is much noisier than the other formats. Avoid it with Muon and Lion.")


def _memory(option: str, given: str | None) -> float:
    if given is None and option == "--host":
        return meminfo.free_bytes()
    if given is None and torch.cuda.is_available():
        return float(torch.cuda.get_device_properties().total_memory)
    if given is None:
        raise ValueError("torch sees no GPU here, so give the size of yours, as in --gpu 24GB")
    if not 1e6 <= (size := sizes.bytes_in(given, option)) < math.inf:
        raise ValueError(f"{option} needs a size with its unit, such as 24GB")
    return size


def _model(name: str) -> nn.Module:
    with torch.device("meta"):
        if (count := sizes.count_in(name)) is not None:
            return _stack_of(count)
        import transformers

        try:
            config = transformers.AutoConfig.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{name!r} is neither a count such as 8B nor a whole model that transformers can "
                f"read: {error}"
            ) from error
        cls = getattr(transformers, (config.architectures or [""])[0], None)
        model: nn.Module = cls(config) if cls else transformers.AutoModel.from_config(config)
        return model


def _stack_of(count: int) -> nn.Module:
    """Shaped like a Llama, with 16 blocks at 1B and 80 at 70B, and at most 128,000 words."""
    if count < 10**6:
        raise ValueError("a count of parameters needs its unit, as in 350M or 8B")
    depth = math.ceil(16 * (count / 1e9) ** 0.378)
    width = 128 * max(round(math.sqrt(count / depth / 12.5) / 128), 1)
    words = min(128_000, round(0.15 * count / width))
    rows = round((count / width - 2 * words) / depth / 4)
    layers = (
        nn.Sequential(*(nn.Linear(width, rows, bias=False) for _ in range(4))) for _ in range(depth)
    )
    head = nn.Linear(width, words, bias=False)
    parts = {"embedding": nn.Embedding(words, width), "layers": nn.ModuleList(layers)}
    return nn.ModuleDict(parts | {"head": head})


def _ways(model: nn.Module, cls: type, places: list[tuple[dict[str, Any], str]]) -> Iterator[_Way]:
    params = "muon_groups(model)" if spec_of(cls).iterates else "model.parameters()"
    rate = inspect.signature(cls).parameters.get("lr")
    required: dict[str, Any] = {"lr": 1e-4} if rate and rate.default is rate.empty else {}
    for place, heading in places:
        seen: list[Estimate] = []
        for changes in (required | each for each in ({}, *SMALLER)):
            try:
                need = estimate(model, cls, **place, **changes)
            except ValueError:  # float16 cannot be rounded at random
                continue
            if need not in seen and (place or not need["host_bytes"]):  # CPUAdam always offloads
                seen.append(need)
                typed = as_typed(changes | {k: v for k, v in place.items() if k != "weights"})
                first = "offload_weights(model); " if "weights" in place else ""
                call = f"{cls.__name__}({', '.join(filter(None, [params, typed]))})"
                yield _Way(heading, need, first + call)


if __name__ == "__main__":
    main()
