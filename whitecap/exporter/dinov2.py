"""DINOv2 as one graph over patches, so that a whole view and a close look share its weights."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import Dinov2Model

from whitecap.bundle.graphs import CHECKER, CLOSE, WHOLE
from whitecap.checkpoints.hub import Checkpoint
from whitecap.exporter.diffusion import require_match
from whitecap.exporter.eager import Tracer
from whitecap.exporter.layers import self_attention
from whitecap.exporter.onnx_writer import REFERENCE_EXTENTS
from whitecap.exporter.segments import Axes, Segment, Tensors
from whitecap.runtime.checks.features import checker_inputs

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's
EARLIER_TAP = 2 / 3  # of the layers; those features keep more of a small object than the last do


class PatchEncoder(Segment):
    on_device = False

    def __init__(self, model: Any) -> None:
        super().__init__()
        embeddings, self.layers, self.norm = model.embeddings, model.encoder.layer, model.layernorm
        self.heads, self.tap = model.config.num_attention_heads, round(EARLIER_TAP * len(self.layers))
        weight = embeddings.patch_embeddings.projection.weight
        self.projection = nn.Parameter((weight / STD.view(3, 1, 1)).flatten(1), False)
        # A black image leaves the class token and each patch's position, with the mean taken off.
        whole, close = (embeddings(_normalised(torch.zeros(1, 3, s.height, s.width)))[0] for s in (WHOLE, CLOSE))
        self.class_token, self.positions = nn.Buffer(whole[:1]), nn.Buffer(torch.cat([whole[1:], close[1:]]))

    def dynamic_axes(self, name: str) -> Axes:
        return {0: "tokens"} if name == "position_index" else {0: "views", 1: "tokens"}

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        patches = nn.functional.linear(given["patches"], self.projection)
        placed = patches + self.positions.index_select(0, given["position_index"])
        tokens = torch.cat([self.class_token.expand(patches.shape[0], 1, -1), placed], 1)
        states = []
        for layer in self.layers:
            attention = layer.attention
            mixed = self_attention(attention, attention.o_proj, self.heads, layer.norm1(tokens))
            tokens = tokens + layer.layer_scale1(mixed)
            tokens = tokens + layer.layer_scale2(layer.mlp(layer.norm2(tokens)))
            states.append(tokens)
        return {"patch_features": torch.cat([self.norm(states[-1]), self.norm(states[self.tap - 1])], 2)[:, 1:]}


def _normalised(pixels: Tensor) -> Tensor:
    return (pixels - MEAN.view(3, 1, 1)) / STD.view(3, 1, 1)


@torch.no_grad()
def export_dinov2(checkpoint: Checkpoint, tracer: Tracer) -> None:
    model = checkpoint.model(Dinov2Model)
    segment = tracer.segments[CHECKER] = PatchEncoder(model)
    coarse = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8))
    for size in (WHOLE, CLOSE):  # the last is the one that is stored
        views = [coarse.rotate(90 * turns).resize(size) for turns in range(REFERENCE_EXTENTS["views"])]
        pixels = torch.from_numpy(np.stack([np.asarray(view) for view in views])).permute(0, 3, 1, 2) / 255
        states = model(_normalised(pixels), output_hidden_states=True)
        wanted = torch.cat([states.last_hidden_state, model.layernorm(states.hidden_states[segment.tap])], 2)[:, 1:]
        require_match("checker", tracer(CHECKER, **checker_inputs(views))["patch_features"], wanted)
