"""The filter's eyes: any segmenter that scores the words of a vocabulary on one tile."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import logit

from whitecap.arrays import Floats, Mask, Photo, Region, Size, resize_mask
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.classes import ClassTable, LabelClass, readable
from whitecap.engines.networks import Networks
from whitecap.errors import WhitecapError
from whitecap.imaging.tiles import TileGrid, feather
from whitecap.runtime.diffusion.text import FILTER_TOKENIZER, Tokenizer
from whitecap.runtime.diffusion.vae import finite

PHRASES_AT_ONCE = 16
UNSEEN = 255  # in a map of words, where no tile lay


@dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...]
    obstacles: frozenset[str]

    @classmethod
    def of(cls, table: ClassTable, obstacle_words: Sequence[str], fixed: Sequence[str] | None) -> "Vocabulary":
        """`fixed` is the class list of a segmenter that takes no other words."""
        roles = {one.phrase: one.role for one in table} | dict.fromkeys(map(readable, obstacle_words), "object")
        if fixed is None:
            vague = {one.phrase for one in table if one.is_background}  # no picture looks like it
            words = tuple(word for word, role in roles.items() if role not in ("", "ignore") and word not in vague)
        else:
            words = tuple(map(readable, fixed))
            # Whatever nobody has called harmless is an obstacle.
            roles = {word: roles.get(word) or LabelClass(0, word).completed().role or "object" for word in words}
        if len(words) >= UNSEEN:
            raise WhitecapError(f"The filter would have {len(words)} words, and takes {UNSEEN - 1}.")
        return cls(words, frozenset(word for word in words if roles[word] == "object"))

    @property
    def obstacle_indices(self) -> list[int]:
        return [index for index, word in enumerate(self.words) if word in self.obstacles]

    def translate(self, mask: Mask, table: ClassTable) -> Mask:
        """Class ids to word indices."""
        index_of = np.full(256, UNSEEN, np.uint8)
        for one in table:
            if one.phrase in self.words and one.role != "ignore":
                index_of[one.id] = self.words.index(one.phrase)
        return index_of[mask]


class Segmenter(Protocol):
    tile: Size
    graphs: tuple[str, ...]

    def log_odds(self, tile: Photo) -> list[Floats]:
        """A map for each word. It spans the tile, at any resolution."""


class ClipSeg:
    graphs: tuple[str, ...] = ("filter_image", "filter_decoder")

    def __init__(self, networks: Networks, tile: Size, token_ids: Sequence[object]) -> None:
        self.tile, self._networks = tile, networks
        self._meanings = np.concatenate([networks("filter_text", token_ids=ids)["meaning"] for ids in token_ids])
        networks.release("filter_text")

    def log_odds(self, tile: Photo) -> list[Floats]:
        features = self._networks("filter_image", image=_as_input(tile))
        logits = [
            self._networks("filter_decoder", meanings=self._meanings[at : at + PHRASES_AT_ONCE], **features)["logits"]
            for at in range(0, len(self._meanings), PHRASES_AT_ONCE)
        ]
        return [one for batch in logits for one in finite(batch, "filter's output")]


class OwnSegmenter:
    graphs: tuple[str, ...] = ("filter",)

    def __init__(self, networks: Networks, tile: Size) -> None:
        self.tile, self._networks = tile, networks

    def log_odds(self, tile: Photo) -> list[Floats]:
        scores = finite(self._networks("filter", image=_as_input(tile))["scores"][0], "filter's output")
        return list(logit(scores.clip(1e-30, 1 - 1e-7)))


class Filter:
    def __init__(self, bundle: Bundle, table: ClassTable, obstacle_words: Sequence[str]) -> None:
        assert bundle.manifest.filter is not None
        self._spec = bundle.manifest.filter
        self.vocabulary = Vocabulary.of(table, obstacle_words, self._spec.classes)
        if self._spec.classes is None:
            self._token_ids = list(map(Tokenizer(bundle.folder / FILTER_TOKENIZER), self.vocabulary.words))

    def start(self, networks: Networks) -> tuple[str, ...]:
        self.segmenter: Segmenter = (
            ClipSeg(networks, self._spec.tile, self._token_ids)
            if self._spec.classes is None
            else OwnSegmenter(networks, self._spec.tile)
        )
        return self.segmenter.graphs

    def see(self, photo: Photo, region: Region, scale: float) -> Mask:
        """The word at each pixel around `region`, from the tile whose centre is nearest."""
        size = self.segmenter.tile
        grid = TileGrid.fitting(Size.of(photo), size, scale)
        scaled, weight = grid.photo(photo), feather(size.height, size.width)
        seen, best = np.full(scaled.shape[:2], UNSEEN, np.uint8), np.zeros(scaled.shape[:2], np.float32)
        for tile in grid.tiles(grid.cells(region)):
            words = best_words(self.segmenter.log_odds(scaled[tile]), self.vocabulary.obstacle_indices)
            np.copyto(seen[tile], resize_mask(words, size), where=weight > best[tile])
            best[tile] = np.maximum(best[tile], weight)
        return resize_mask(grid.cropped(seen), grid.original)


def best_words(log_odds: Sequence[Floats], obstacles: list[int]) -> Mask:
    """The top word, or an obstacle that is more likely there than not: the words' chances need not add up to 1."""
    surest, obstacle = _leader(log_odds, obstacles)
    return np.where(surest > 0, obstacle, _leader(log_odds, range(len(log_odds)))[1])


def _leader(maps: Sequence[Floats], rising_indices: Iterable[int]) -> tuple[Floats, Mask]:
    """`max` and `argmax`, one map at a time. That stays in the CPU's cache, and is several times as fast."""
    top, leader = np.full_like(maps[0], -np.inf), np.zeros(maps[0].shape, np.uint8)
    for index in rising_indices:
        np.maximum(leader, (maps[index] > top) * np.uint8(index), out=leader)
        np.maximum(top, maps[index], out=top)
    return top, leader


def _as_input(tile: Photo) -> Floats:
    return tile.transpose(2, 0, 1)[None] / np.float32(255)
