"""X-Decoder as the filter's segmenter. A word is the mean of many phrases, and each query chooses among the words."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

import numpy as np
from scipy.special import softmax

from whitecap.arrays import Floats
from whitecap.bundle.manifest import HEADS_FOLDER, Bundle
from whitecap.engines.base import Tensor
from whitecap.engines.networks import Networks
from whitecap.files import read_arrays, whole_file
from whitecap.progress import Progress, track, when_slow
from whitecap.runtime.checks.segmenters import OpenSegmenter, in_batches
from whitecap.runtime.diffusion.text import FILTER_TOKENIZER, Tokenizer
from whitecap.runtime.diffusion.vae import finite

NOTHING = "background"  # the word of a query that has found nothing
# The weights were trained with OpenAI's 80 ImageNet prompts for CLIP, and the bare word. These are their parts.
PHOTOS = ["bad", "black and white", "blurry", "bright", "close-up", "cropped", "dark", "good", "jpeg corrupted"]
PHOTOS += ["low resolution", "pixelated"]
WORKS = "doodle", "drawing", "painting", "photo", "rendering", "rendition", "sculpture", "sketch", "tattoo"
LOOKS = "clean", "cool", "dirty", "hard to see", "large", "nice", "small", "weird"
MAKES = "cartoon", "embroidered", "origami", "plastic", "plushie", "toy"


def phrases_for(word: str) -> list[str]:
    media = [*(f"a {kind} photo" for kind in PHOTOS), *(f"a {work}" for work in WORKS), "art", "graffiti", "itap"]
    phrases = [word, f"itap of my {word}", *(f"a photo of {which} {word}" for which in ("many", "my", "one"))]
    for article in ("a", "the"):
        phrases += [f"{medium} of {article} {word}" for medium in media]
        phrases += [f"a photo of {article} {look} {word}" for look in LOOKS]
        phrases += [f"{article} {make} {word}" for make in MAKES]
        phrases.append(f"{article} {word} in a video game")
    return [f"{phrase}." for phrase in phrases]


class XDecoder(OpenSegmenter):
    def __init__(self, bundle: Bundle, networks: Networks, words: Sequence[str]) -> None:
        super().__init__(networks, len(words))
        self._folder = bundle.folder / HEADS_FOLDER
        self._tokenizer = Tokenizer(bundle.folder / FILTER_TOKENIZER)
        self._words = [*words, NOTHING]
        for word in words:  # one that is too long is refused before any work
            self._tokenizer(max(phrases_for(word), key=self._tokenizer.count))

    def _embedded_words(self, progress: Progress) -> Floats:
        words = track(self._words, "Encoding the filter's words", when_slow(progress))
        return np.stack([self._cached_embedding(word) for word in words])

    def _cached_embedding(self, word: str) -> Floats:
        key = json.dumps([self._networks.graphs["filter_text"].digest, word])
        path = self._folder / f"word-{hashlib.sha256(key.encode()).hexdigest()[:24]}.npz"
        if stored := read_arrays(path):
            return stored["embedding"]
        embedding = self._embedding(word)
        with suppress(OSError):  # a read-only bundle encodes its words at every start
            self._folder.mkdir(exist_ok=True)
            with whole_file(path) as file:
                np.savez(file, embedding=embedding)
        return embedding

    def _embedding(self, word: str) -> Floats:
        """Phrases of one length go together, so that no work is spent on padding."""
        tokenizer = self._tokenizer
        rows = []
        for length, phrases in groupby(sorted(phrases_for(word), key=tokenizer.count), tokenizer.count):
            ids = np.concatenate([tokenizer(phrase)[:, :length] for phrase in phrases])
            rows += [self._networks("filter_text", token_ids=batch)["meanings"] for batch in in_batches(ids)]
        return _unit(_unit(finite(np.concatenate(rows), "filter's output")).mean(axis=0))

    def _logits(self, image: Floats) -> Iterator[Tensor]:
        tile = self._networks("filter_image", image=image)
        queries = self._networks.engine.fetch(tile["queries"]).astype(np.float32)
        weights = softmax(self._embeddings @ queries.T, axis=0)[:-1]  # each query's probability of each word
        given = {"masks": tile["masks"], "total_weights": weights.sum(axis=0, keepdims=True)}
        for batch in in_batches(weights):
            yield self._networks("filter_decoder", weights=batch, **given)["logits"]


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))
