"""What one command of the benchmark prints, and keeps in a file for benchmarks/publish.py."""

import argparse
import importlib.metadata
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .. import __version__


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", type=_writable, metavar="FILE", help="also write the results here"
    )


def _writable(name: str) -> Path:
    if (file := Path(name)).is_dir() or not file.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {file}")
    return file


class Results:
    """Each table is reported as it ends, so that stopping early loses little."""

    def __init__(self, hardware: str, facts: str, file: Path | None, **data: Any) -> None:
        """`data` is written too, as it stands after each table."""
        self._hardware, self._file, self._data = hardware, file, data
        self._facts = f"fused-optim {__version__}, torch {torch.__version__}, {facts}"
        self._tables: dict[str, dict[str, Any]] = {}
        self._distributions = importlib.metadata.packages_distributions()
        print(f"{hardware}: {self._facts}", flush=True)

    def add(self, key: str, markdown: str, packages: Iterable[str] = ()) -> None:
        """`packages` are the import names of those whose releases matter, if they were used."""
        print(f"\n{markdown}", flush=True)
        imported = (each for each in packages if each in sys.modules)
        used = (name for each in imported for name in self._distributions.get(each, ()))
        releases = {name: importlib.metadata.version(name) for name in used if name != "torch"}
        self._tables[key] = {"markdown": markdown, "releases": releases}
        if self._file:
            results = {"hardware": self._hardware, "facts": self._facts, "tables": self._tables}
            self._file.write_text(
                json.dumps(results | self._data, indent=2) + "\n", encoding="utf-8"
            )
