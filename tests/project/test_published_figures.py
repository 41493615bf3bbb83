"""benchmarks/publish.py, on the real pages."""

import importlib
import json

import pytest

from fused_optim.bench import _report
from fused_optim.bench._cases import CASES
from fused_optim.bench._results import Results
from fused_optim.bench._run import Row
from fused_optim.bench._timing import Timing
from harness import ROOT

PAGE, README = ((ROOT / name).read_text() for name in ("docs/benchmarks.md", "README.md"))


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("publish")


def run_of(file, *keys):
    results = Results("A card", "some facts", file)
    times = {"torch fused": Timing.of([0.96, 1.2, 1.44]), "ours": Timing.of([0.004])}
    for key in keys:
        results.add(key, _report.table([Row(key, "gpt2", 2.0, times)]), ["pytest", "absent"])
    return json.loads(file.read_text())


def test_the_readme_has_the_pages_figures(publish):
    assert publish.with_headlines(README, publish.tables_of(PAGE)) == README


def test_the_page_names_cases_that_exist(publish):
    keys = [key for region in publish.REGION.finditer(PAGE) for key in region["keys"].split()]
    steps = {key.partition("/")[2] for key in keys if key.startswith(("cuda/", "cpu/"))}
    assert {name for name, case in CASES.items() if case.by_default} <= steps <= CASES.keys()


def test_a_run_replaces_its_region_and_the_headline_and_nothing_else(publish, tmp_path):
    keys = "cpu/adamw", "cpu/master", "cpu/master-int8"
    page = publish.with_results(PAGE, [run_of(tmp_path / "run.json", *keys)])
    assert f"some facts, pytest {pytest.__version__}." in page
    before, after = publish.tables_of(PAGE), publish.tables_of(page)
    assert {key for key in after if after[key] != before[key]} == {*keys}
    assert after["cpu/adamw"].cells["torch fused"] == {"gpt2": "1200 ±10%"}
    headlines = " ".join(publish.with_headlines(README, after).split())
    assert "| AdamW on a CPU | | 300× | | torch | A card |" in headlines


def test_a_region_is_never_mixed_from_two_runs(publish, tmp_path):
    with pytest.raises(ValueError, match=r"lacks \['cpu/master', 'cpu/master-int8'\]"):
        publish.with_results(PAGE, [run_of(tmp_path / "run.json", "cpu/adamw")])
