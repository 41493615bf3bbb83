"""Llama models with random weights, for the benchmarks of whole training iterations."""

from typing import Any

import torch
from torch.nn import Module

VOCABULARY = 128256
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
LLAMA_3B = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 22,
    "num_attention_heads": 24,
}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}


def llama(sizes: dict[str, int], dtype: torch.dtype, is_checkpointed: bool = False) -> Module:
    """The model is on the GPU, and has the same weights on every call."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **heads | sizes)
    torch.manual_seed(0)
    with torch.device("cuda", 0):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if is_checkpointed:  # transformers has renamed this method
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    assert isinstance(model, Module)
    return model
