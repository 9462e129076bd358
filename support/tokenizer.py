"""A small tokenizer in CLIP's scheme, for miniature text encoders."""

import re
from itertools import pairwise

from tokenizers import pre_tokenizers
from transformers import CLIPTokenizer

from support.landscapes import MATERIALS
from whitecap.recipes import BUILT_IN


def learn_merges() -> list[list[str]]:
    """Each word adds the merges that it lacks. The library's trainer breaks ties differently in every process."""
    text = [path.read_text() for path in BUILT_IN.values()]
    text += ["This image contains obstacle obstacles and", *MATERIALS]
    ranks: dict[tuple[str, str], int] = {}
    for word in sorted(set(re.findall("[a-z]+", " ".join(text).lower()))):
        parts = [*word[:-1], f"{word[-1]}</w>"]
        while pairs := list(pairwise(parts)):
            best = min(pairs, key=lambda pair: ranks.get(pair, len(ranks)))
            ranks.setdefault(best, len(ranks))
            start = pairs.index(best)
            parts[start : start + 2] = ["".join(best)]
    return [list(pair) for pair in ranks]


def byte_level_tokenizer(merges: list[list[str]] | None = None, **options: str) -> CLIPTokenizer:
    """CLIP's scheme: any text encodes, and each of the recipes' words is one token."""
    pairs = [tuple(pair) for pair in merges or learn_merges()]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, pairs)]
    tokens = [*dict.fromkeys(tokens), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({token: i for i, token in enumerate(tokens)}, pairs, model_max_length=77, **options)
