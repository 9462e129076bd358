"""X-Decoder in three graphs, so that a phrase and a tile are each encoded once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from whitecap.arrays import Size
from whitecap.checkpoints.x_decoder.layers import Resize, constant
from whitecap.checkpoints.x_decoder.loading import XDecoder, load_x_decoder
from whitecap.checkpoints.x_decoder.query_decoder import MASK_STRIDE
from whitecap.exporter.best_word import export_best_word
from whitecap.exporter.eager import Tracer
from whitecap.exporter.onnx_writer import REFERENCE_EXTENTS
from whitecap.exporter.segments import Axes, Segment, Tensors

MEAN = 123.675, 116.28, 103.53  # ImageNet's, in levels of 255
STD = 58.395, 57.12, 57.375
LEAST_SHARE = 1e-5  # keeps the logits finite


class PhraseEncoder(Segment):
    on_device = False

    def __init__(self, model: XDecoder) -> None:
        super().__init__()
        self.encoder = model.text_encoder

    def dynamic_axes(self, name: str) -> Axes:
        return {0: "phrases", 1: "phrase_tokens"} if name == "token_ids" else {0: "phrases"}

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        return {"meanings": self.encoder(given["token_ids"])}


class TileEncoder(Segment):
    """RGB in 0..1 to each query's mask and embedding. An embedding's length is the scale of the words' logits."""

    def __init__(self, model: XDecoder) -> None:
        super().__init__()
        self.backbone = model.backbone
        self.pixel_decoder = model.pixel_decoder
        self.query_decoder = model.query_decoder
        self.scale = model.logit_scale.exp().item()
        self.mean = constant(torch.tensor(MEAN).view(3, 1, 1) / 255)
        self.std = constant(torch.tensor(STD).view(3, 1, 1) / 255)

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        features = self.backbone((given["image"] - self.mean) / self.std)
        embeddings, masks = self.query_decoder(*self.pixel_decoder(features))
        scaled = self.scale * functional.normalize(embeddings.float(), dim=1)
        return {"queries": scaled.to(masks.dtype), "masks": masks}


class ScoreDecoder(Segment):
    """A word's score is the sum of the queries' masks, each weighted by its probability of that word.

    Masks overlap, so all words' scores may add up to more than 1. Where they do, they are divided by their sum.
    """

    def __init__(self, model: XDecoder) -> None:
        super().__init__()
        self.enlarge = Resize(model.shape.side // MASK_STRIDE, model.shape.side)
        self.one = nn.Parameter(torch.ones(()), requires_grad=False)  # a segment's parameters tell its precision

    def dynamic_axes(self, name: str) -> Axes:
        return {0: "phrases"} if name in ("weights", "logits") else {}

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        masks = self.enlarge(given["masks"]).sigmoid()
        scores = given["weights"] @ masks.flatten(1)
        total = given["total_weights"] @ masks.flatten(1)
        shares = (scores / torch.maximum(total, self.one)).float()
        logits = (shares + LEAST_SHARE).log() - ((1 - shares).relu() + LEAST_SHARE).log()
        return {"logits": logits.to(masks.dtype).view(-1, *masks.shape[1:])}


@torch.no_grad()
def export_x_decoder(name: str, tracer: Tracer) -> tuple[Size, Any]:
    """Adds the graphs to `tracer`. Returns the tile's size and the tokenizer."""
    model, tokenizer = load_x_decoder(name)
    tracer.segments["filter_text"] = PhraseEncoder(model)
    tracer.segments["filter_image"] = TileEncoder(model)
    tracer.segments["filter_decoder"] = ScoreDecoder(model)

    rng = np.random.default_rng(0)
    side = model.shape.side
    ids_shape = REFERENCE_EXTENTS["phrases"], REFERENCE_EXTENTS["phrase_tokens"]
    tracer("filter_text", token_ids=rng.integers(len(tokenizer), size=ids_shape, dtype=np.int32))
    blocks = rng.random((1, 3, 8, 8), np.float32).repeat(side // 8, axis=2).repeat(side // 8, axis=3)
    tile = tracer("filter_image", image=0.8 * blocks + 0.2 * rng.random(blocks.shape, np.float32))
    # No word has nearly all of a pixel, where half precision could not reproduce the stored logit.
    weights = rng.random((ids_shape[0], model.shape.queries), np.float32) / ids_shape[0]
    given = {"masks": tile["masks"], "weights": weights, "total_weights": weights.sum(0, keepdims=True)}
    export_best_word(tracer("filter_decoder", **given)["logits"].shape, tracer)
    return Size(side, side), tokenizer
