"""The network's dimensions. The published file has no config."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    side: int = 512  # pixels of a tile
    stem_width: int = 96  # each further stage doubles it
    depths: tuple[int, ...] = (2, 2, 6, 2)
    width: int = 512  # of both decoders, and of the text encoder
    heads: int = 8
    encoder_layers: int = 6
    decoder_layers: int = 9
    queries: int = 101
    text_layers: int = 12
    vocabulary: int = 49408
    context: int = 77  # tokens

    @property
    def stage_widths(self) -> list[int]:
        return [self.stem_width << stage for stage in range(len(self.depths))]


FOCAL_T = Shape()
