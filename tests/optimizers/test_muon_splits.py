"""muon_groups splits a projection where the model's own forward pass does."""

import logging
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from fused_optim import FusedMuon, muon_groups
from harness import step_together

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 32}
LLAMA = {**SMALL, "intermediate_size": 40, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {**LLAMA, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 10}
HEADS = {"q_proj": [12] * 4, "[kv]_proj": [12] * 2}
HALVES = {"gate_up_proj": [40, 40]}
# By model type: its sizes, the splits by default, those that per_head adds or changes, and what is
# left whole and logged by default.
MODELS = {
    "llama": (LLAMA, {}, HEADS, None),
    "qwen3": ({**LLAMA, "head_dim": 16}, {}, {"q_proj": [16] * 4, "[kv]_proj": [16] * 2}, None),
    "phi3": (LLAMA, {"qkv_proj": [48, 24, 24], **HALVES}, {"qkv_proj": [12] * 8}, None),
    "mixtral": ({**EXPERTS, "num_local_experts": 3}, HALVES, HEADS, None),
    "gpt_oss": ({**EXPERTS, "num_local_experts": 3, "head_dim": 12}, {}, HEADS, "gate_up_proj"),
    "deepseek_v3": (
        {**LLAMA, **LATENT, "num_key_value_heads": 4, "q_lora_rank": 20},
        {"kv_a_proj_with_mqa": [16, 4]},
        {"q_b_proj": [12] * 4, "kv_b_proj": [8, 10] * 4},
        "kv_b_proj",
    ),
    "gpt_neox": (SMALL, {}, {"query_key_value": [12] * 12}, "query_key_value"),
    "bloom": (SMALL, {}, {"query_key_value": [12] * 12}, "query_key_value"),
    "falcon": (SMALL, {"query_key_value": [48, 12, 12]}, {"query_key_value": [12] * 6}, None),
    "gpt_bigcode": (SMALL, {"c_attn": [48, 12, 12]}, {"c_attn": [12] * 6}, None),
    "gpt2": (SMALL, {}, {}, "c_attn"),
    "bert": ({**SMALL, "intermediate_size": 40}, {}, {"query|key|value": [12] * 4}, None),
    "modernbert": (
        {**SMALL, "intermediate_size": 40, "pad_token_id": 0},
        {"Wqkv": [48] * 3, "Wi": [40, 40]},
        {"Wqkv": [12] * 12},
        None,
    ),
}


def built(name, **changes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **{**MODELS[name][0], **changes})
    return transformers.AutoModel.from_config(config).eval()


def splits_in(model, **options):
    names = {param: name for name, param in model.named_parameters()}
    groups = [group for group in muon_groups(model, **options) if "split_sizes" in group]
    return {names[param]: group["split_sizes"] for group in groups for param in group["params"]}


def spelled_out(model, patterns):
    return {
        name: sizes
        for name, _ in model.named_parameters()
        for pattern, sizes in patterns.items()
        if re.search(rf"\.({pattern})(\.weight)?$", name)
    }


def heads_of_rows(model, inputs):
    """For each matrix, the set of (query, key or value; head) that each of its rows reaches."""
    seen, attend = [], functional.scaled_dot_product_attention

    def noting(query, key, value, *others, **keywords):
        seen.append((query, key, value))
        return attend(query, key, value, *others, **keywords)

    with mock.patch.object(functional, "scaled_dot_product_attention", noting):
        model(inputs)
    matrices = {
        name: param
        for name, param in model.named_parameters()
        if param.ndim == 2 and param.requires_grad
    }
    reached = {name: [set() for _ in param] for name, param in matrices.items()}
    for kind, tensor in zip("qkv", seen[0] if seen else (), strict=False):
        for head, values in enumerate(tensor.unbind(1)):
            loss = (values * torch.randn_like(values)).sum()
            grads = torch.autograd.grad(loss, [*matrices.values()], None, True, allow_unused=True)
            for name, grad in zip(matrices, grads, strict=True):
                for row in () if grad is None else grad.any(1).nonzero():
                    reached[name][row].add((kind, head))
    return reached


def assert_splits_follow_the_attention(model, inputs, per_head):
    """All rows of a part reach the same heads, or the same kind, and no other part does."""
    reached = heads_of_rows(model, inputs)
    for name, sizes in splits_in(model, per_head=per_head).items():
        if not any(rows := reached.get(name, ())) or "kv_a" in name:
            continue
        marks = [frozenset(row if per_head else (kind for kind, _ in row)) for row in rows]
        parts = [{marks[at] for at in part} for part in torch.arange(len(rows)).split(sizes)]
        assert {len(part) for part in parts} == {1}, name
        assert len(set().union(*parts)) == len(parts), name


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_models_of_transformers(name, per_head, caplog):
    model, (_, usual, heads, logged) = built(name), MODELS[name]
    with caplog.at_level(logging.INFO, "fused_optim"):
        splits = splits_in(model, per_head=per_head)
    assert splits == spelled_out(model, usual | heads if per_head else usual)
    is_logged = logged and not spelled_out(model, {logged: []}).keys() <= splits.keys()
    messages = [each.message for each in caplog.records if each.name == "fused_optim"]
    assert [logged in message for message in messages] == ([True] if is_logged else [])
    assert_splits_follow_the_attention(model, torch.arange(1, 7)[None], per_head)
    step_together(FusedMuon(muon_groups(model, per_head=per_head), beta2=0.95))


@pytest.mark.parametrize("per_head", [False, True])
def test_keys_and_values_among_groups_of_queries(per_head):
    model = built("falcon", new_decoder_architecture=True, num_kv_heads=2)
    assert list(splits_in(model, per_head=per_head).values()) == [[12] * 8] * per_head
    assert_splits_follow_the_attention(model, torch.arange(1, 7)[None], per_head)


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize(
    ("name", "is_split"),
    [
        ("vit_tiny_patch16_224", True),
        ("eva02_tiny_patch14_224", True),
        ("beit_base_patch16_224", True),
        ("hiera_tiny_224", True),
        ("levit_128s", False),
        ("tiny_vit_5m_224", False),
    ],
)
def test_the_models_of_timm(name, is_split, per_head):
    model = pytest.importorskip("timm").create_model(name).eval()
    assert any("qkv" in key for key in splits_in(model, per_head=per_head)) == is_split
    first = next(name for name, _ in model.named_parameters() if "qkv" in name)
    for key, param in model.named_parameters():
        param.requires_grad_(key == first)
    assert_splits_follow_the_attention(model, torch.randn(1, 3, 224, 224), per_head)


def test_torchs_attention():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2)
    assert list(splits_in(model).values()) == [[16] * 3] * 2
    assert list(splits_in(model, per_head=True).values()) == [[8] * 6] * 2
    assert splits_in(model, legacy_groups=True) == {}


class Attention(nn.Module):
    def __init__(self, **rows):
        super().__init__()
        self.n_head, self.head_dim = 4, 8
        for name, count in rows.items():
            self.add_module(name, nn.Linear(32, count))


def test_a_model_of_ones_own(caplog):
    model = nn.ModuleList([Attention(c_q=32, c_k=16, c_v=64, c_attn=96, c_proj=32)] * 2)
    assert splits_in(model, per_head=True) == {"0.c_q.weight": [8] * 4, "0.c_k.weight": [8] * 2}
    assert re.search("c_v.weight.*c_attn.weight", caplog.text)


def test_a_subclass_with_a_forward_pass_of_its_own_is_left_whole():
    model = built("gpt_bigcode")
    attention = model.h[0].attn
    attention.__class__ = type("Wrapped", (type(attention),), {})
    assert splits_in(model)
    attention.__class__ = type("Changed", (type(attention),), {"forward": lambda self, x: x})
    assert not splits_in(model)
