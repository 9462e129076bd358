"""Prompts to token ids and embeddings, with the checkpoint's own tokenizer. A prompt is never cut."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from whitecap.arrays import Floats
from whitecap.engines.networks import Runner
from whitecap.errors import WhitecapError

TEXT_TOKENIZER = "tokenizers/text.json"
FILTER_TOKENIZER = "tokenizers/filter.json"


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(str(path))  # export set its padding
        self.limit: int = len(self._tokenizer.encode("").ids)
        self.count = cache(self._count)

    def _count(self, text: str) -> int:
        return sum(self._tokenizer.encode(text).attention_mask)

    def __call__(self, prompt: str) -> NDArray[np.int32]:
        """(1, limit)"""
        ids = self._tokenizer.encode(prompt).ids
        if len(ids) > self.limit:
            raise WhitecapError(
                f"A prompt would have {len(ids)} tokens, and the text encoder takes {self.limit}. "
                f"Shorten the recipe's words or the class table's nouns: \"{prompt}\""
            )
        return np.array([ids], np.int32)


def embed(run: Runner, tokenizer: Tokenizer, prompts: Sequence[str]) -> Floats:
    """(prompts, limit, width)"""
    return np.concatenate([run("text_encoder", token_ids=tokenizer(prompt))["text_embedding"] for prompt in prompts])
