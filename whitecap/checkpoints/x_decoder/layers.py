"""Pieces that several of the network's parts use."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.mask2former.modeling_mask2former import Mask2FormerSinePositionEmbedding

from whitecap.checkpoints.x_decoder.shape import Shape

EXPANSION = 4  # of each feed-forward layer
BLOCKED = -1e4  # added to an attention score. It is finite, so that half precision holds it


def attention_layer(shape: Shape) -> nn.MultiheadAttention:
    return nn.MultiheadAttention(shape.width, shape.heads, batch_first=True)


def attended(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = layer(query, key, value, attn_mask=bias, need_weights=False)[0]
    return output


def constant(tensor: Tensor) -> Tensor:
    """It follows the module's type, and is in no checkpoint."""
    return nn.Buffer(tensor, persistent=False)


def tokens_of(feature_map: Tensor) -> Tensor:
    return feature_map.flatten(2).transpose(1, 2)


def positions(side: int, width: int) -> Tensor:
    """(1, side * side, width)"""
    embedding = Mask2FormerSinePositionEmbedding(width // 2, normalize=True)
    return tokens_of(embedding(torch.Size([1, width, side, side]), "cpu", torch.float32)).clone()


class Resize(nn.Module):
    """Antialiased bicubic resizing of square maps, as two matrix products. TensorRT 10.0 refuses the operator."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        rows = torch.eye(before)[None, None]
        self.weights = constant(functional.interpolate(rows, (before, after), mode="bicubic", antialias=True)[0, 0])

    def forward(self, maps: Tensor) -> Tensor:
        return self.weights.T @ (maps @ self.weights)
