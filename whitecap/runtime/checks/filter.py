"""The open-vocabulary filter: its words, its segmenter, and the tiles that it sees a photo in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from whitecap.arrays import Mask, Photo, Region, Size
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.classes import NO_INDEX, ClassTable, LabelClass, indexed, readable
from whitecap.engines.networks import Networks
from whitecap.errors import WhitecapError
from whitecap.imaging.resize import resize_mask
from whitecap.imaging.tiles import Tile, TileGrid, feather
from whitecap.runtime.checks.segmenters import ClipSeg, OwnSegmenter, Segmenter
from whitecap.runtime.checks.x_decoder import XDecoder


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


SEGMENTERS: dict[str, Callable[[Bundle, Networks, Sequence[str]], Segmenter]] = {
    "clipseg": ClipSeg,
    "x-decoder": XDecoder,
    "own": OwnSegmenter,
}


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
