"""The plugin in a real axolotl run. axolotl is heavy and pins its own transformers, so this test
runs only where it has been installed by hand: see CONTRIBUTING.md.
"""

import importlib.util
import json
import re

import pytest
import torch

from harness import ROOT, python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("axolotl"), reason="needs axolotl")


@pytest.fixture
def train(tmp_path):
    import transformers
    import yaml

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": len(tokenizer)}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    for part in (tokenizer, transformers.AutoModelForCausalLM.from_config(config)):
        part.save_pretrained(tmp_path / "model")
    lines = [json.dumps({"text": f"Line {number} of a short text."}) for number in range(32)]
    (tmp_path / "text.jsonl").write_text("\n".join(lines))
    usual = {
        "base_model": str(tmp_path / "model"),
        "datasets": [{"path": str(tmp_path / "text.jsonl"), "type": "completion"}],
        "dataset_prepared_path": str(tmp_path / "prepared"),
        "special_tokens": {"pad_token": tokenizer.eos_token},
        "sequence_len": 32,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "embedding_lr": 0.002,
        "weight_decay": 0.1,
        "max_grad_norm": 0.1,
        "optimizer": "adamw_torch",
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "bf16": False,
    }

    def run(name, check=True, **more):
        settings = {**usual, "output_dir": str(tmp_path / name), **more}
        (file := tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(settings))
        return python("-m", "axolotl.cli.train", file, check=check, AXOLOTL_DO_NOT_TRACK="1")

    return run


def test_the_manuals_configuration_follows_axolotls_own_run_and_resumes(train, tmp_path):
    import yaml

    def logged(name, key):
        state = json.loads((tmp_path / name / "checkpoint-4/trainer_state.json").read_text())
        return [entry[key] for entry in state["log_history"]]

    def saved(name):
        return torch.load(tmp_path / name / "checkpoint-4/optimizer.pt")["state"]

    page = (ROOT / "docs/frameworks.md").read_text()
    plugin = yaml.safe_load("plugins:" + page.partition("```yaml\nplugins:")[2].partition("```")[0])
    train("stock", optimizer=plugin["optimizer"])
    train("ours", **plugin)
    train("resumed", **plugin, resume_from_checkpoint=str(tmp_path / "ours/checkpoint-2"))
    for key in ("loss", "grad_norm"):
        assert logged("ours", key) == pytest.approx(logged("stock", key), rel=1e-2)
    assert any("exp_avg_q8v1" in entry for entry in saved("ours").values())
    torch.testing.assert_close(saved("resumed"), saved("ours"), rtol=0, atol=0)

    train("muon", **{**plugin, "fused_optim": "Muon"})
    groups = torch.load(tmp_path / "muon/checkpoint-4/optimizer.pt")["param_groups"]
    assert {(g.get("use_muon", True), g["initial_lr"]) for g in groups} == {
        (True, 0.01),
        (False, 0.01),
        (False, 0.002),
    }
    refused = train("other", check=False, **{**plugin, "optimizer": "adopt_adamw"})
    assert "has no equivalent of the Trainer's" in refused.stderr


def test_relora_prunes_narrow_state(train, tmp_path):
    lora = {"adapter": "lora", "lora_r": 256, "lora_alpha": 8, "lora_target_linear": True}
    lora |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o")}  # they need a GPU
    restarts = {"relora": True, "jagged_restart_steps": 3, "jagged_restart_warmup_steps": 1}
    plugin = {"plugins": ["fused_optim.integrations.axolotl.FusedOptimPlugin"]}
    run = train(
        "relora", optimizer="adamw_8bit", lr_scheduler="cosine", **lora, **restarts, **plugin
    )
    [percent] = re.findall(r"optimizer states zeroed: (\d+)\.", run.stdout + run.stderr)
    assert int(percent) >= 89
