"""Real subclasses of the Trainer, attached and as they come."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")

from fused_optim.integrations.transformers import optimizer_of
from trainers import ARGUMENTS, ROWS, assert_follows_the_stock_trainer, llama, trained

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("fresh_accelerate")]

USUAL = {**ARGUMENTS, "use_cpu": True, "bf16": False}
TEXTS = [" ".join(map(str, row)) for row in ROWS.tolist()]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(67)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="0", pad_token="1"
    )


def sft(trl, folder):
    data = datasets.Dataset.from_dict({"text": TEXTS})
    config = trl.SFTConfig(folder, **USUAL)
    return trl.SFTTrainer(llama(), config, train_dataset=data, processing_class=tokenizer())


def dpo(trl, folder):
    columns = {"prompt": TEXTS[:16], "chosen": TEXTS[16:32], "rejected": TEXTS[32:48]}
    data = datasets.Dataset.from_dict({k: [f"{t} " for t in v] for k, v in columns.items()})
    config = trl.DPOConfig(folder, **{**USUAL, "max_grad_norm": 0.01})
    return trl.DPOTrainer(
        llama(), llama(), config, train_dataset=data, processing_class=tokenizer()
    )


def grpo(trl, folder):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    config = trl.GRPOConfig(folder, num_generations=2, max_completion_length=4, **USUAL)
    data = datasets.Dataset.from_dict({"prompt": TEXTS})
    return trl.GRPOTrainer(
        llama(), reward, config, train_dataset=data, processing_class=tokenizer()
    )


@pytest.mark.parametrize("make", [sft, dpo, grpo])
@pytest.mark.parametrize("resumes", [False, True])
def test_trl(tmp_path, make, resumes):
    trl = pytest.importorskip("trl")
    if resumes:
        make(trl, tmp_path / "first").train()
    checkpoint = str(tmp_path / "first/checkpoint-2") if resumes else None
    assert_follows_the_stock_trainer(
        lambda: make(trl, tmp_path), lambda trainer: trainer.train(checkpoint)
    )


@pytest.fixture
def with_a_classifier(tmp_path):
    """A Trainer of sentence-transformers, whose loss has weights with a rate of their own."""
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=67, num_hidden_layers=1, **sizes)
    for part in (transformers.BertModel(config), tokenizer()):
        part.save_pretrained(tmp_path / "model")
    columns = {"a": TEXTS[:32], "b": TEXTS[32:], "label": [0, 1] * 16}

    def make(folder=tmp_path, **more):
        torch.manual_seed(0)
        model = library.SentenceTransformer(str(tmp_path / "model"), device="cpu")
        arguments = library.SentenceTransformerTrainingArguments(
            folder, learning_rate_mapping={r"classifier\.": 0.01}, **USUAL, **more
        )
        data = datasets.Dataset.from_dict(columns)
        return library.SentenceTransformerTrainer(
            model, arguments, data, loss=SoftmaxLoss(model, 16, 2)
        )

    return make


def test_sentence_transformers(with_a_classifier):
    _, ours = assert_follows_the_stock_trainer(with_a_classifier)
    assert not torch.equal(ours.loss.classifier.weight, with_a_classifier().loss.classifier.weight)


@pytest.mark.parametrize("optimizer", ["lion", "muon"])
def test_another_rule_keeps_its_groups(with_a_classifier, optimizer):
    trainer = trained(with_a_classifier(), optimizer=optimizer)
    groups = optimizer_of(trainer).param_groups
    rates = {param: group["initial_lr"] for group in groups for param in group["params"]}
    assert [rates.pop(param) for param in trainer.loss.classifier.parameters()] == [0.01, 0.01]
    assert set(rates.values()) == {3e-3}
    assert rates.keys() == set(trainer.model.parameters())
