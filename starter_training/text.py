"""The starters' tokenizer and the size of their text encoders."""

from functools import cache
from typing import Any

from transformers import CLIPTokenizer

from starter_training.loop import stored
from support.tokenizer import byte_level_tokenizer, learn_merges


@cache
def tokenizer() -> CLIPTokenizer:
    return byte_level_tokenizer(stored("merges", learn_merges))


def token_ids(prompts: list[str]) -> Any:
    return tokenizer()(prompts, padding="max_length", return_tensors="pt").input_ids


def encoder_config(width: int) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer()),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "bos_token_id": tokenizer().bos_token_id,
        "eos_token_id": tokenizer().eos_token_id,
        "pad_token_id": tokenizer().pad_token_id,
    }
