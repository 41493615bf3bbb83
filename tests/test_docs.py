"""The code in docstrings and in the manual runs."""

import doctest
import importlib
import pkgutil
import re

import pytest

import fused_optim
from harness import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if BLOCK.search(page.read_text())
]


def test_docstrings():
    names = [f"fused_optim.{module.name}" for module in pkgutil.iter_modules(fused_optim.__path__)]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 20
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_pages(page):
    names = {}
    for block in BLOCK.findall(page.read_text()):
        exec(block, names)
    assert names["optimizer"].state
