"""The groups that `attach` gives FusedMuon, on whose order its checkpoints depend."""

import pytest

pytest.importorskip("transformers")

from torch import nn

from fused_optim.integrations.transformers import attach
from trainers import llama, trainer_of

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("fresh_accelerate"),
    pytest.mark.slow,
]


def groups_of(folder, model, **options):
    attach(trainer := trainer_of(folder, model=model), "muon", **options)
    names = {param: name for name, param in model.named_parameters()}
    return [
        (group.get("use_muon", True), group["weight_decay"], [names[p] for p in group["params"]])
        for group in trainer.create_optimizer().param_groups
    ]


@pytest.mark.parametrize("adamw", [{}, {"legacy_groups": True}, {"weight_decay": 0.25}], ids=str)
def test_an_ordinary_model_has_the_groups_of_release_0_2_0(adamw, tmp_path):
    model = llama()
    # The Trainer decays this vector, and does not decay a matrix with such a name.
    model.model.layers[0].gain = nn.Parameter(model.model.norm.weight.detach().clone())
    model.model.layers[0].bias_table = nn.Embedding(4, 4)
    names = [name for name, _ in model.named_parameters()]
    decayed = ["model.embed_tokens.weight", "model.layers.0.gain", "lm_head.weight"]
    assert groups_of(tmp_path, model, adamw=adamw) == [
        (True, 0.5, [name for name in names if name.endswith("_proj.weight")]),
        (False, adamw.get("weight_decay", 0.5), decayed),
        (False, 0.0, [name for name in names if "norm" in name or "bias" in name]),
    ]


@pytest.mark.parametrize("legacy_groups", [False, True])
def test_a_depthwise_filter_has_muon_only_in_the_legacy_groups(legacy_groups, tmp_path):
    model = llama()
    model.model.layers[0].conv = nn.Conv1d(8, 8, 4, groups=8)
    (_, _, with_muon), *_ = groups_of(tmp_path, model, adamw={"legacy_groups": legacy_groups})
    assert ("model.layers.0.conv.weight" in with_muon) == legacy_groups


@pytest.mark.parametrize("name", ["FusedMuon", "AdaMuon"])
def test_heads_are_split_and_the_rest_gets_adamw(name, tmp_path):
    attach(trainer := trainer_of(tmp_path, model=(model := llama())), name, per_head=True, eps=1e-5)
    groups = {
        p: group for group in trainer.create_optimizer().param_groups for p in group["params"]
    }
    attention, table = model.model.layers[0].self_attn, groups[model.model.embed_tokens.weight]
    queries = groups[attention.q_proj.weight]
    assert queries["split_sizes"] == [attention.head_dim] * model.config.num_attention_heads
    assert "split_sizes" not in groups[attention.o_proj.weight]
    assert (table["use_muon"], table["lr"], table["eps"]) == (False, queries["lr"], 1e-5)
    assert queries["eps"] == (1e-5 if name == "AdaMuon" else 1e-7)
