"""The manual's configurations for the frameworks that take an import path."""

import ast
import importlib
import pkgutil
import re
import shlex

import pytest
import torch

from fused_optim import FusedAdamW
from harness import ROOT, assert_same, clones, parameters, step_together, through_a_file

omegaconf = pytest.importorskip("omegaconf")

PAGE = (ROOT / "docs/frameworks.md").read_text()
CLEAN = {
    "lr": 2e-5,
    "betas": (0.9, 0.95),
    "weight_decay": 0.1,
    "state_dtype": torch.int8,
    "master_weights": True,
}


def block_under(heading):
    return re.search(rf"### {heading}\n.*?```\w+\n(.*?)```", PAGE, re.DOTALL)[1]


def from_hydra(params):
    hydra = pytest.importorskip("hydra.utils")
    return hydra.instantiate(omegaconf.OmegaConf.create(block_under("Hydra")).optimizer)(params)


def from_verl(params):
    """verl imports the class, and passes on three options and the overrides as they are."""
    config = omegaconf.OmegaConf.create(block_under("verl")).optim
    cls = getattr(importlib.import_module(config.optimizer_impl), config.optimizer)
    usual = {key: config[key] for key in ("lr", "weight_decay", "betas")}
    return cls(params, **usual, **config.override_optimizer_config)


def from_kohya(params):
    """kohya splits each argument at "=", and reads its value as a Python literal."""
    _, rate, _, path, _, *arguments = shlex.split(block_under("kohya").replace("\\\n", ""))
    options = {key: ast.literal_eval(text) for key, text in (a.split("=") for a in arguments)}
    return pkgutil.resolve_name(path)(params, lr=float(rate), **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [from_hydra, from_verl, from_kohya])
def test_strings_lists_and_mappings_give_what_python_values_give(build, offloading):
    optimizer = build(params := parameters(offloading, torch.bfloat16, [(65, 67), (5,)]))
    clean = FusedAdamW(clones(params), **CLEAN)
    step_together(optimizer, clean, steps=2)
    assert_same(optimizer, clean)
    assert optimizer.memory_report()["by_device"].keys() == {"cpu"}
    assert through_a_file(optimizer.state_dict())["param_groups"][0]["betas"] == (0.9, 0.95)
