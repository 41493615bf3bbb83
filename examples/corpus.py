"""Text as bytes, so that any file in any encoding will do."""

import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor


def python_reference() -> bytes:
    """The language reference that `help()` shows: about half a megabyte of English."""
    return "\n".join(dict.fromkeys(topics.values())).encode()


def python_source() -> bytes:
    """The standard library without its tests: about 10 MB, mixed so that its end is typical."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
    files = sorted(f for f in root.rglob("*.py") if skipped.isdisjoint(f.relative_to(root).parts))
    random.Random(0).shuffle(files)
    return b"\n".join(file.read_bytes() for file in files)


class Corpus:
    """The last tenth of the text is held out."""

    def __init__(self, text: bytes, context: int, device: torch.device) -> None:
        self.window = context + 1
        if len(text) < 10 * self.window:
            raise ValueError(f"it has {len(text)} bytes, and needs at least {10 * self.window}")
        tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
        self.training, self.held_out = tokens.tensor_split([len(text) - len(text) // 10])

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        windows = self.training.unfold(0, self.window, 1)
        return windows[torch.randint(len(windows), (count,), generator=generator)].long()

    def held_out_windows(self, at_most: int) -> Tensor:
        windows = self.held_out.unfold(0, self.window, self.window)
        return windows[:: -(-len(windows) // at_most)].long()
