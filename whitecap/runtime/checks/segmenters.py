"""The open-vocabulary filter: any segmenter that gives a map for each word, and the tiles that it sees a photo in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Protocol

import numpy as np
from scipy.special import logit

from whitecap.arrays import Floats, Mask, Photo, Region, Size
from whitecap.bundle.graphs import BEST_WORD, PHRASES_AT_ONCE
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.classes import NO_INDEX, ClassTable, LabelClass, indexed, readable
from whitecap.engines.base import Tensor
from whitecap.engines.networks import Networks
from whitecap.errors import WhitecapError
from whitecap.imaging.resize import resize_mask
from whitecap.imaging.tiles import Tile, TileGrid, feather
from whitecap.runtime.checks.metrics import best_index
from whitecap.runtime.diffusion.text import FILTER_TOKENIZER, Tokenizer
from whitecap.runtime.diffusion.vae import finite


@dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...]
    obstacles: frozenset[str]
    word_of_class: dict[int, str]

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
        if len(words) >= NO_INDEX:
            raise WhitecapError(f"The filter would have {len(words)} words, and takes {NO_INDEX - 1}.")
        obstacles = frozenset(word for word in words if roles[word] == "object")
        return cls(words, obstacles, {one.id: one.phrase for one in table if one.role != "ignore"})

    @property
    def obstacle_indices(self) -> list[int]:
        return [index for index, word in enumerate(self.words) if word in self.obstacles]

    def indices(self, mask: Mask) -> Mask:
        return indexed(mask, self.word_of_class, self.words)


class Segmenter(Protocol):
    def start(self) -> None:
        """Does the work that all tiles share, and loads its graphs."""

    def log_odds(self, tile: Photo) -> list[Floats]:
        """A map for each word. It spans the tile, at any resolution."""

    def best_words(self, tile: Photo, obstacles: list[int]) -> Mask:
        """`best_words` of those maps."""


class ClipSeg:
    def __init__(self, bundle: Bundle, networks: Networks, words: Sequence[str]) -> None:
        self._networks = networks
        self._token_ids = list(map(Tokenizer(bundle.folder / FILTER_TOKENIZER), words))

    def start(self) -> None:
        _ = self._text_embeddings
        self._networks.release("filter_text")
        self._networks.load(
            name for name in ("filter_image", "filter_decoder", BEST_WORD) if name in self._networks.graphs
        )

    def log_odds(self, tile: Photo) -> list[Floats]:
        image = _as_input(tile)
        with self._networks.exclusive():
            batches = [self._networks.engine.fetch(logits) for logits in self._logits(image)]
        return [one for batch in batches for one in finite(batch.astype(np.float32, copy=False), "filter's output")]

    def best_words(self, tile: Photo, obstacles: list[int]) -> Mask:
        if BEST_WORD not in self._networks.graphs:
            return best_words(self.log_odds(tile), obstacles)
        image = _as_input(tile)
        is_obstacle = np.isin(np.arange(len(self._token_ids)), obstacles).astype(np.float32)
        bests = []
        with self._networks.exclusive():
            for start, logits in zip(count(0, PHRASES_AT_ONCE), self._logits(image)):
                flags = is_obstacle[start : start + PHRASES_AT_ONCE]
                given = {"logits": logits, "is_obstacle": flags, "position": np.arange(len(flags), dtype=np.int32)}
                bests.append(self._networks(BEST_WORD, **given)["best"])
        top, batch = best_index([finite(one, "filter's output") for one in bests])
        rank = (top.astype(np.int32) & (PHRASES_AT_ONCE - 1)).astype(np.uint8)
        return batch * np.uint8(PHRASES_AT_ONCE) + np.uint8(PHRASES_AT_ONCE - 1) - rank

    def _logits(self, image: Floats) -> Iterator[Tensor]:
        """For each batch of words. Each is overwritten by the next."""
        features = self._networks("filter_image", image=image)
        for embeddings in self._text_embeddings:
            yield self._networks("filter_decoder", meanings=embeddings, **features)["logits"]

    @cached_property
    def _text_embeddings(self) -> list[Floats]:
        """In batches."""
        rows = np.concatenate([self._networks("filter_text", token_ids=ids)["meaning"] for ids in self._token_ids])
        return [rows[start : start + PHRASES_AT_ONCE] for start in range(0, len(rows), PHRASES_AT_ONCE)]


class OwnSegmenter:
    def __init__(self, bundle: Bundle, networks: Networks, words: Sequence[str]) -> None:
        self._networks = networks

    def start(self) -> None:
        self._networks.load(["filter"])

    def log_odds(self, tile: Photo) -> list[Floats]:
        scores = finite(self._networks("filter", image=_as_input(tile))["scores"][0], "filter's output")
        return list(logit(scores.clip(1e-30, 1 - 1e-7)))

    def best_words(self, tile: Photo, obstacles: list[int]) -> Mask:
        return best_words(self.log_odds(tile), obstacles)


SEGMENTERS: dict[str, type[ClipSeg | OwnSegmenter]] = {"clipseg": ClipSeg, "own": OwnSegmenter}


@dataclass(frozen=True)
class Tiling:
    """The tiles that cover a region of a photo."""

    grid: TileGrid
    tiles: list[Tile]
    nearest: list[Region]  # for each tile, its pixels that no earlier tile's centre is nearer to


class Filter:
    def __init__(self, bundle: Bundle, networks: Networks, table: ClassTable, obstacle_words: Sequence[str]) -> None:
        spec = bundle.manifest.filter
        assert spec is not None
        self.tile = spec.tile
        self.vocabulary = Vocabulary.of(table, obstacle_words, spec.classes)
        self.segmenter: Segmenter = SEGMENTERS[spec.kind](bundle, networks, self.vocabulary.words)

    def tiles_on(self, region: Region, scale: float) -> Tiling:
        grid = TileGrid.fitting(Size.of(region), self.tile, scale)
        tiles = grid.tiles(grid.cells(region))
        weight = feather(self.tile.height, self.tile.width)
        best = np.zeros(grid.padded_shape, np.float32)
        nearest = []
        for tile in tiles:
            nearest.append(weight > best[tile])
            best[tile] = np.maximum(best[tile], weight)
        return Tiling(grid, tiles, nearest)

    def word_map(self, photo: Photo, tiling: Tiling) -> Mask:
        """The word at each pixel, from the tile whose centre is nearest. NO_INDEX where no tile lies."""
        scaled = tiling.grid.photo(photo)
        seen = np.full(scaled.shape[:2], NO_INDEX, np.uint8)
        for tile, nearest in zip(tiling.tiles, tiling.nearest, strict=True):
            words = self.segmenter.best_words(scaled[tile], self.vocabulary.obstacle_indices)
            np.copyto(seen[tile], resize_mask(words, self.tile), where=nearest)
        return resize_mask(tiling.grid.cropped(seen), tiling.grid.original)


def best_words(log_odds: Sequence[Floats], obstacles: list[int]) -> Mask:
    """The top word, or an obstacle that is more likely there than not: the words' chances need not add up to 1."""
    surest, obstacle = best_index(log_odds, obstacles)
    return np.where(surest > 0, obstacle, best_index(log_odds)[1])


def _as_input(tile: Photo) -> Floats:
    return np.ascontiguousarray(tile.transpose(2, 0, 1))[None] / np.float32(255)
