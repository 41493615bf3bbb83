"""The examples' text, and its UTF-8 bytes as tokens."""

import argparse
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor


def python_reference() -> bytes:
    """The language reference that `help()` shows: about half a megabyte of English."""
    return "\n".join(dict.fromkeys(topics.values())).encode()


def add_text_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument("--encoding", default="utf-8-sig", help="of that file; default: UTF-8")


def read_text(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> str:
    """The text that the options name. If it cannot be read, the program ends with the reason."""
    if arguments.text is None:
        return python_reference().decode()
    try:
        return arguments.text.read_text(arguments.encoding)
    except OSError as error:
        parser.error(f"cannot read {arguments.text}: {error.strerror}")
    except (UnicodeError, LookupError) as error:
        parser.error(
            f"cannot read {arguments.text}: {error}. "
            "Name the file's encoding with --encoding, such as utf-16 or cp1252"
        )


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
