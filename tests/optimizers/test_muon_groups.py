"""muon_groups on real architectures, and the optimizer that it makes inside a Trainer."""

import re

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from fused_optim import FusedMuon, muon_groups
from harness import assert_same, params_of

# transformers warns about itself.
pytestmark = pytest.mark.filterwarnings("ignore")

DECODER = {
    **{"hidden_size": 64, "intermediate_size": 96, "vocab_size": 67, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_labels": 5}
MAMBA = {"hidden_size": 32, "vocab_size": 67, "num_hidden_layers": 1, "state_size": 8}
STAGES = {"depths": [1, 1], "num_labels": 5}
TOWER = {**ENCODER, "num_attention_heads": 2, "vocab_size": 67}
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
    "mamba": ("MambaForCausalLM", MAMBA, r"_proj\.weight", None),
    "mamba2": (
        "Mamba2ForCausalLM",
        {**MAMBA, "num_heads": 8, "head_dim": 8},
        r"_proj\.weight",
        None,
    ),
    "qwen3 next": (
        "Qwen3NextForCausalLM",
        {**DECODER, **EXPERTS},
        r"_proj\w*\.weight",
        r"experts\.",
    ),
    "deepseek": (
        "DeepseekV3ForCausalLM",
        {**DECODER, "first_k_dense_replace": 1},
        r"_proj\w*\.weight",
        r"\.experts\.",
    ),
    "llama4": ("Llama4ForCausalLM", DECODER, r"_proj\.weight", r"experts\."),
    "rwkv": ("RwkvForCausalLM", DECODER, r"(key|value|receptance|output)\.weight", None),
    "t5": ("T5ForConditionalGeneration", {"num_layers": 1}, r"\.([qkvo]|w[io])\.weight", None),
    "xlnet": ("XLNetLMHeadModel", {"n_layer": 1}, r"attn\.[qkvor]$|layer_\d\.weight", None),
    "bert": ("BertForPreTraining", TOWER, r"(query|key|value|dense)\.weight", None),
    "clip": (
        "CLIPModel",
        {"text_config": TOWER, "vision_config": TOWER},
        r"(_proj|fc\d)\.weight",
        None,
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {**STAGES, "num_stages": 2, "hidden_sizes": [8, 16]},
        r"(pwconv\d|downsampling_layer\.1)\.weight",
        None,
    ),
}


def built(name):
    cls = getattr(pytest.importorskip("transformers"), MODELS[name][0])
    return cls(cls.config_class(**MODELS[name][1]))


def names_by_kind(model):
    names = {param: name for name, param in model.named_parameters()}
    kinds = {p: g.get("matrices", "adamw") for g in muon_groups(model) for p in g["params"]}
    return {kind: [names[p] for p in names if kinds.get(p) == kind] for kind in kinds.values()}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_what_gets_muon(name):
    with torch.device("meta"):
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


def module(class_name="Module", **parts):
    """A shape stands for a bare parameter."""
    made = type(class_name, (nn.Module,), {})()
    for name, part in parts.items():
        setattr(made, name, nn.Parameter(torch.ones(part)) if isinstance(part, tuple) else part)
    return made


def stack(**parts):
    return nn.ModuleList([module(**parts)])


def linear(reads=8, writes=8):
    return nn.Linear(reads, writes, bias=False)


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        (nn.Conv1d(8, 8, 4, groups=8, bias=False), "adamw"),
        (nn.Conv2d(8, 16, 7, groups=8, bias=False), "adamw"),
        (nn.ConvTranspose2d(8, 16, 3, groups=8, bias=False), "adamw"),
        (nn.Conv2d(8, 8, 3, groups=2, bias=False), "flatten"),
        (nn.LSTM(8, 8, bias=False), "flatten"),
        (nn.utils.parametrizations.spectral_norm(nn.Conv1d(4, 4, 9, bias=False)), "flatten"),
        (module("S4Kernel", A_real=(8, 16), C=(8, 16, 2), D=(2, 8)), "adamw"),
        (module("Quantizer", weight=(64, 8), codes=(2, 64, 8)), "adamw"),
        (module("ShortConv", conv_weight=(8, 4)), "adamw"),
        (module("Mixer", conv_weight=(8, 1, 4)), "adamw"),
        (module("Mixer", conv_weight=(16, 8, 3)), "flatten"),
        (module("CastedLinear", weight=(16, 8)), "flatten"),
        (module("Attention", q=(8, 8), k=(8, 8)), "flatten"),
        (module("Mixer", c_fc=(8, 32), w2=(32, 8), W_O=(8, 8)), "flatten"),
        (module("Mixer", qkv_w=(3, 8, 8)), "batch"),
        (module("Experts", first=(16, 8, 8)), "batch"),
        (module(weights=nn.ParameterList([torch.ones(8, 8)])), "flatten"),
        (module("AdaLayerNorm", linear=linear()), "flatten"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_part_of_a_block(part, kind):
    assert names_by_kind(module(blocks=stack(part=part))).keys() == {kind}


@pytest.mark.parametrize(
    "name", ["scale_shift_table", "gamma", "queries", "latents", "rel_pos_w", "time_decay", "rpb"]
)
def test_a_bare_parameter_beside_layers_is_no_map(name):
    attention = module("Attention", qkv=linear(), kernel_size=3, **{name: (6, 8)})
    assert names_by_kind(module(blocks=stack(attn=attention))) == {
        "flatten": ["blocks.0.attn.qkv.weight"],
        "adamw": [f"blocks.0.attn.{name}"],
    }


@pytest.mark.parametrize(
    ("parts", "hidden"),
    [
        pytest.param(
            {"wte": (64, 8), "lm_head_w": (64, 8), "h": stack(attn_w=(24, 8), fc=(32, 8))},
            ["h.0.attn_w", "h.0.fc"],
            id="a GPT without layers",
        ),
        pytest.param({"w1": (8, 8), "w2": (8, 8), "w3": (3, 8)}, ["w1", "w2"], id="a bare MLP"),
        pytest.param(
            {
                **{"x_embedder": linear(), "conv_in": nn.Conv2d(4, 8, 3), "proj_out": linear()},
                "blocks": stack(time_emb_proj=linear(), proj_out=linear()),
            },
            ["blocks.0.time_emb_proj.weight", "blocks.0.proj_out.weight"],
            id="a diffusion model",
        ),
        pytest.param(
            {"body": linear(), "policy": linear(8, 4), "value": linear(8, 2)},
            ["body.weight"],
            id="two heads",
        ),
        pytest.param(
            {"net": nn.Sequential(module("A", fc=linear()), module("B", fc=linear()))},
            ["net.0.fc.weight"],
            id="a head of its own class",
        ),
        pytest.param(
            {"layers": stack(gate=linear(8, 4), w_gate=(4, 8, 8))},
            ["layers.0.w_gate"],
            id="a router beside bare experts",
        ),
    ],
)
def test_the_edges_of_a_model_get_adamw(parts, hidden):
    kinds = names_by_kind(module(**parts))
    assert kinds.get("flatten", []) + kinds.get("batch", []) == hidden


@pytest.mark.slow
def test_an_adapter_goes_with_the_layer_that_it_adapts():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["table", "fc1", "fc2"], r=4)
    model = module(table=nn.Embedding(9, 8), fc1=linear(), fc2=linear())
    kinds = names_by_kind(peft.inject_adapter_in_model(config, model))
    assert kinds["flatten"] == ["fc1.lora_A.default.weight", "fc1.lora_B.default.weight"]
    assert len(kinds["adamw"]) == 4


def test_norms_biases_and_vectors_are_never_decayed():
    block = module(norm=nn.LayerNorm((4, 8)), fc=nn.Linear(8, 8), up_bias=(4, 8), gamma=(1, 8, 1))
    model = module(table=nn.Embedding(9, 8), blocks=nn.ModuleList([block]))
    optimizer = FusedMuon(muon_groups(model, lr=0.5, weight_decay=0.5), lr=0.5, weight_decay=0.25)
    for param in model.parameters():
        param.grad = torch.zeros_like(nn.init.ones_(param))
    optimizer.step()
    assert {n: p.unique().item() for n, p in model.named_parameters() if (p != 1).any()} == {
        "table.weight": 0.75,
        "blocks.0.fc.weight": 0.875,
    }
    assert len(params_of(optimizer)) == 7


@pytest.mark.parametrize("as_given", [float, torch.tensor])
@pytest.mark.parametrize(
    ("rate", "gain", "expected"),
    [
        (0.02, None, 1e-3),
        (0.02, "original", 1e-3),
        (1e-4, None, 1e-4),
        (0.02, "match_rms_adamw", 0.02),
    ],
)
def test_the_rate_of_adamw_groups_that_have_none(as_given, rate, gain, expected):
    model, late = module(table=nn.Embedding(9, 8), blocks=stack(fc=nn.Linear(8, 8))), linear()
    optimizer = FusedMuon(muon_groups(model), as_given(rate), 0.0, adjust_lr_fn=gain)
    optimizer.add_param_group({"params": late.weight, "use_fallback": True})
    assert {type(group["lr"]) for group in optimizer.param_groups} == {type(as_given(rate))}
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    others = params_of(optimizer)[1:]
    for param in others:
        param.grad = torch.ones_like(nn.init.zeros_(param))
    optimizer.step()
    assert float(optimizer.param_groups[0]["lr"]) == pytest.approx(rate / 2)
    assert [param.unique().item() for param in others] == pytest.approx([-expected / 2] * 3)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_model_that_fsdp1_has_flattened_is_refused(use_orig_params, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, cpu = torch.distributed.HashStore(), torch.device("cpu")
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = nn.Sequential(linear(), linear())
        model = FullyShardedDataParallel(model, use_orig_params=use_orig_params, device_id=cpu)
        with pytest.raises(ValueError, match=r"has flattened .* Use fully_shard"):
            muon_groups(model)
    finally:
        torch.distributed.destroy_process_group()


def test_a_layer_without_a_shape_is_refused():
    partitioned = linear()
    partitioned.weight.data = torch.empty(0)  # as DeepSpeed's ZeRO-3 leaves it
    for layer in (partitioned, nn.LazyLinear(8)):
        with pytest.raises(ValueError, match=r"'0\.weight' .* has no rows and columns"):
            muon_groups(nn.Sequential(layer, linear()))


def test_the_options_go_to_the_adamw_groups():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    groups = FusedMuon(muon_groups(model, lr=3e-3, weight_decay=0.5), lr=0.02).param_groups
    assert [(group["lr"], group["weight_decay"], group.get("betas")) for group in groups] == [
        (0.02, 0.1, None),
        (3e-3, 0.5, (0.9, 0.95)),
        (3e-3, 0.0, (0.9, 0.95)),
    ]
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
