"""The code in docstrings and in the manual runs, and gives what it says."""

import doctest
import importlib.util
import inspect
import pkgutil
import re
import shutil

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import fused_optim
from harness import ROOT, leave, params_of, python, torchrun

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
RECIPES = ROOT / "docs/frameworks.md"
SHARDING = ROOT / "docs/sharding.md"
PAGES = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {RECIPES, SHARDING}
LEAVING = inspect.getsource(leave) + "import sys; leave()"


@pytest.mark.compiler
def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(fused_optim.__path__, "fused_optim.")]
    names = [name for name in names if ".integrations." not in name]  # each needs its framework
    modules = [fused_optim, *map(importlib.import_module, names)]
    results = [doctest.testmod(module, extraglobs={"torch": torch}) for module in modules]
    examples = sum(path.read_text().count(">>> ") for path in ROOT.glob("python/**/*.py"))
    assert sum(result.attempted for result in results) == examples
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize(
    "page",
    sorted(page for page in PAGES if BLOCK.search(page.read_text())),
    ids=lambda page: page.name,
)
def test_pages(page):
    if "@rule(" in page.read_text() and not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    names, before, steps = {}, [], []

    def note_weights(optimizer, *_):
        before[:] = [param.detach().clone() for param in params_of(optimizer)]

    def check_that_they_moved(optimizer, *_):
        steps.append(optimizer)
        assert all(param.isfinite().all() for param in params_of(optimizer))
        is_still = all(map(torch.equal, before, params_of(optimizer)))
        assert is_still == bool(getattr(optimizer, "step_skipped", False))

    with (
        register_optimizer_step_pre_hook(note_weights),
        register_optimizer_step_post_hook(check_that_they_moved),
    ):
        for block in BLOCK.findall(page.read_text()):
            exec(block, names)
    assert names["optimizer"].state
    assert steps


def recipes(section, folder, preamble="", ending=""):
    """A script of the page's beginning and one section."""
    beginning, *sections = RECIPES.read_text().split("\n## ")
    [text] = [text for text in sections if text.startswith(section)]
    script = folder / "recipes.py"
    blocks = [*BLOCK.findall(beginning), *BLOCK.findall(text)]
    script.write_text("\n".join([preamble, *blocks, "assert optimizer.state", ending]))
    return script


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_the_distributed_recipes(tmp_path):
    no_compiling = (
        "import deepspeed; deepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False"
    )
    script = recipes(
        "torch.distributed",
        tmp_path,
        no_compiling,
        LEAVING,
    )
    torchrun(2, script, CHECKPOINTS=str(tmp_path), CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")


def test_the_sharding_page(tmp_path):
    check = "assert 'exp_avg_q8v1' in optimizer.state[model.weight]"
    lines = [*BLOCK.findall(SHARDING.read_text()), check, LEAVING]
    (script := tmp_path / "page.py").write_text("\n".join(lines))
    torchrun(2, script, CHECKPOINTS=str(tmp_path), CUDA_VISIBLE_DEVICES="")


def test_the_trainers_recipes(tmp_path):
    for framework in ("lightning", "peft", "trl"):
        pytest.importorskip(framework)
    python(recipes("Trainers", tmp_path), CHECKPOINTS=str(tmp_path))


def test_the_recipes_of_plain_loops(tmp_path):
    pytest.importorskip("torchtitan")
    python(recipes("Plain loops", tmp_path), CHECKPOINTS=str(tmp_path))


def test_the_timm_recipe(tmp_path):
    pytest.importorskip("timm")
    python(recipes("timm", tmp_path))
