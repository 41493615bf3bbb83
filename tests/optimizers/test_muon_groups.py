"""muon_groups on real architectures, and the optimizer that it makes inside a Trainer."""

import re

import pytest
import torch
from torch import nn

from fused_optim import FusedMuon, muon_groups
from harness import assert_same

# transformers warns about itself.
pytestmark = pytest.mark.filterwarnings("ignore")

DECODER = {
    **{"hidden_size": 64, "intermediate_size": 96, "vocab_size": 67, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_labels": 5}
# A class, its configuration, and patterns for all that gets Muon: as one matrix, and as a stack.
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER, r"_proj\.weight", None),
    "tied llama": ("LlamaForCausalLM", {**DECODER, "tie_word_embeddings": True}, "_proj", None),
    "headless llama": ("LlamaModel", DECODER, r"_proj\.weight", None),
    "llama classifier": ("LlamaForSequenceClassification", DECODER, r"_proj\.weight", None),
    "qwen3 moe": ("Qwen3MoeForCausalLM", {**DECODER, **EXPERTS}, r"_proj\.weight", "experts"),
    "gpt-oss": (
        "GptOssForCausalLM",
        {**DECODER, "num_local_experts": 4},
        r"_proj\.weight",
        r"experts.*proj$",
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 67, "n_embd": 32, "n_layer": 2, "n_head": 2},
        r"\.c_\w+\.weight",
        None,
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 5},
        "convolution",
        None,
    ),
    "vit": (
        "ViTForImageClassification",
        {**ENCODER, "num_attention_heads": 2, "image_size": 16, "patch_size": 8},
        r"layers?\.0\.(?!layernorm).*weight",
        None,
    ),
}


def built(name):
    cls = getattr(pytest.importorskip("transformers"), MODELS[name][0])
    return cls(cls.config_class(**MODELS[name][1]))


def names_by_kind(model):
    names = {param: name for name, param in model.named_parameters()}
    groups = muon_groups(model)
    return {g.get("matrices", "adamw"): [names[param] for param in g["params"]] for g in groups}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_what_gets_muon(name):
    model, (*_, flattened, stacked), expected = built(name), MODELS[name], {}
    for each, _ in model.named_parameters():
        kind = "batch" if stacked and re.search(stacked, each) else "adamw"
        expected.setdefault("flatten" if re.search(flattened, each) else kind, []).append(each)
    assert len(expected) == 2 + bool(stacked)
    assert names_by_kind(model) == expected


@pytest.mark.slow
@pytest.mark.cublas
@pytest.mark.parametrize("name", ["tied llama", "qwen3 moe", "gpt2", "resnet", "vit"])
def test_it_learns(device, name):
    model = built(name).to(device, memory_format=torch.channels_last)
    if model.main_input_name == "input_ids":
        inputs = labels = torch.randint(67, (4, 8), device=device)
    else:
        inputs, labels = torch.randn(5, 3, 16, 16, device=device), torch.arange(5, device=device)
    optimizer, losses = FusedMuon(muon_groups(model, lr=3e-3), lr=0.02, max_grad_norm=1.0), []
    for _ in range(40):
        losses.append(model(inputs, labels=labels).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.5 * losses[0]


def test_plain_modules_with_tied_and_frozen_parameters():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(8, 8),
            "tied": nn.Linear(8, 8, bias=False),
            "frozen": nn.Linear(8, 8).requires_grad_(False),
            "audio": nn.Conv1d(4, 8, 3, bias=False),
            "norm": nn.LayerNorm((4, 8), bias=False),
            "attention": nn.MultiheadAttention(8, 2, bias=False),
            "gate": nn.Linear(8, 8, bias=False),
            "fc": nn.Linear(8, 3, bias=False),
        }
    )
    model.tied.weight, model.pos_embed = model.table.weight, nn.Parameter(torch.ones(1, 4, 8))
    hidden = [
        "audio.weight",
        "attention.in_proj_weight",
        "attention.out_proj.weight",
        "gate.weight",
    ]
    others = ["pos_embed", "table.weight", "norm.weight", "fc.weight"]
    assert names_by_kind(model) == {"flatten": hidden, "adamw": others}


def test_the_options_go_to_the_adamw_half():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    muon, adamw = FusedMuon(muon_groups(model, lr=3e-4, weight_decay=0.0), lr=0.02).param_groups
    assert (muon["lr"], muon["weight_decay"]) == (0.02, 0.1)
    assert (adamw["lr"], adamw["weight_decay"], adamw["betas"]) == (3e-4, 0.0, (0.9, 0.95))
    with pytest.raises(TypeError, match="'momentum', which is no option of an AdamW group"):
        muon_groups(model, momentum=0.9)
    with pytest.raises(TypeError, match="the model itself"):
        muon_groups(model.parameters())
    with pytest.raises(ValueError, match=r"muon_groups\(model\)"):
        FusedMuon(model.parameters())


@pytest.mark.slow
@pytest.mark.cublas
@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("offload", [None, "state"])
def test_the_standard_recipe_in_a_trainer(offloading, offload, tmp_path):
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(67, (32, 8))]

    def run(checkpoint):
        torch.manual_seed(0)
        model = built("tied llama").to(offloading, torch.bfloat16)
        options = {"master_weights": True, "state_dtype": "int8", "offload": offload}
        optimizer = FusedMuon(
            muon_groups(model, lr=3e-4), lr=0.02, ns_coefficients="polar_express", **options
        )
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            use_cpu=offloading == "cpu",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None)
        )
        trainer.train(checkpoint)
        return optimizer

    unbroken = run(None)
    assert all(entry["step"] == 4 for entry in unbroken.state.values())
    assert_same(run(str(tmp_path / "checkpoint-2")), unbroken)
