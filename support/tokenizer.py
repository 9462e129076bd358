"""A small tokenizer in CLIP's scheme, for miniature text encoders."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import CLIPTokenizer

from support.landscapes import MATERIALS
from whitecap.recipes import BUILT_IN


def learn_merges() -> list[list[str]]:
    text = [path.read_text() for path in BUILT_IN.values()]
    text += ["This image contains obstacle obstacles and", *MATERIALS]
    learner = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    learner.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False)
    learner.train_from_iterator(map(str.lower, text), trainer)
    return json.loads(learner.to_str())["model"]["merges"]


def byte_level_tokenizer(merges: list[list[str]] | None = None, **options: str) -> CLIPTokenizer:
    """CLIP's scheme: any text encodes, and each of the recipes' words is one token."""
    pairs = [tuple(pair) for pair in merges or learn_merges()]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, pairs)]
    tokens = [*dict.fromkeys(tokens), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({token: i for i, token in enumerate(tokens)}, pairs, model_max_length=77, **options)
