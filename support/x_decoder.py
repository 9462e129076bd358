"""X-Decoder checkpoints with seeded random weights: a miniature, and the published size."""

import json
import shutil
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from support.checkpoints import PUBLISHED
from support.tokenizer import byte_level_tokenizer
from whitecap.checkpoints.x_decoder.loading import FILE, XDecoder
from whitecap.checkpoints.x_decoder.shape import Shape

MERGES = [["o", "f</w>"]]  # so that the tokenizer does not change with the recipes' words
MINIATURE = Shape(
    side=96,
    stem_width=8,
    depths=(1, 1, 1, 1),
    width=64,
    heads=2,
    encoder_layers=1,
    decoder_layers=4,
    queries=11,
    text_layers=2,
    vocabulary=515,
)


def seeded_weights(shapes: Mapping[str, Sequence[int]]) -> dict[str, torch.Tensor]:
    """Each depends only on its name and shape. No layer starts so small or so neutral that a fault in it would hide."""
    weights = {}
    for name, shape in shapes.items():
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(tuple(shape), np.float32)
        if name.endswith("logit_scale"):
            values = np.full_like(values, 3.5)
        elif "gamma" in name:
            values = 0.5 + 0.1 * values
        elif len(shape) == 1:
            values = 0.1 * values + name.endswith("weight")
        elif not any(part in name for part in ("query_", "level_embed", "token_embedding")):
            values /= np.sqrt(values[0].size)
        weights[name] = torch.from_numpy(np.asarray(values, np.float32))
    return weights


def miniature_x_decoder(folder: Path) -> Path:
    byte_level_tokenizer(MERGES).save_pretrained(folder)
    weights = seeded_weights(XDecoder(MINIATURE).published_shapes())
    torch.save(weights | {"criterion.empty_weight": torch.ones(3)}, folder / FILE)
    return folder / FILE


def listed_shapes() -> dict[str, list[int]]:
    lines = (PUBLISHED / "x-decoder/tensors.tsv").read_text().splitlines()
    return {name: json.loads(shape) for name, shape in (line.split("\t") for line in lines if line[0] != "#")}


def full_x_decoder(folder: Path) -> Path:
    if not (folder / FILE).exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("vocab.json", "merges.txt"):
            shutil.copyfile(PUBLISHED / "clipseg-rd64-refined" / name, folder / name)
        torch.save(seeded_weights(listed_shapes()), folder / FILE)
    return folder / FILE
