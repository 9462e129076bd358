"""The query decoder: each query becomes a mask, and an embedding that says what the mask shows."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from whitecap.checkpoints.x_decoder.layers import (
    BLOCKED,
    EXPANSION,
    Resize,
    attended,
    attention_layer,
    constant,
    positions,
    tokens_of,
)
from whitecap.checkpoints.x_decoder.shape import Shape

STRIDES = (32, 16, 8)  # of the levels, which the layers read in turn
MASK_STRIDE = 4


class Level(nn.Module):
    """Constants for one of the pixel decoder's maps."""

    def __init__(self, shape: Shape, stride: int) -> None:
        super().__init__()
        self.position = constant(positions(shape.side // stride, shape.width))
        self.resize = Resize(shape.side // MASK_STRIDE, shape.side // stride)


class CrossAttention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.multihead_attn = attention_layer(shape)
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, x: Tensor, position: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        output: Tensor = self.norm(x + attended(self.multihead_attn, x + position, keys, values, bias))
        return output


class SelfAttention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.self_attn = attention_layer(shape)
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, x: Tensor, position: Tensor, bias: Tensor) -> Tensor:
        placed = x + position
        output: Tensor = self.norm(x + attended(self.self_attn, placed, placed, x, bias))
        return output


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.linear1 = nn.Linear(shape.width, EXPANSION * shape.width)
        self.linear2 = nn.Linear(EXPANSION * shape.width, shape.width)
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.norm(x + self.linear2(self.linear1(x).relu()))
        return output


class MaskEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        first, second, third = self.layers
        output: Tensor = third(second(first(x).relu()).relu())
        return output


class QueryDecoder(nn.Module):
    """The last query stands for the whole picture. It and the others cannot see each other."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        layers = range(shape.decoder_layers)
        self.query_feat = nn.Embedding(shape.queries, shape.width)
        self.query_embed = nn.Embedding(shape.queries, shape.width)
        self.level_embed = nn.Embedding(len(STRIDES), shape.width)
        self.levels = nn.ModuleList(Level(shape, stride) for stride in STRIDES)
        self.transformer_cross_attention_layers = nn.ModuleList(CrossAttention(shape) for _ in layers)
        self.transformer_self_attention_layers = nn.ModuleList(SelfAttention(shape) for _ in layers)
        self.transformer_ffn_layers = nn.ModuleList(FeedForward(shape) for _ in layers)
        self.decoder_norm = nn.LayerNorm(shape.width)
        self.mask_embed = MaskEmbedding(shape.width)
        self.class_embed = nn.Parameter(torch.zeros(shape.width, shape.width))
        is_last = torch.arange(shape.queries) == shape.queries - 1
        self.apart = constant(BLOCKED * (is_last[:, None] != is_last).float())

    def forward(self, levels: list[Tensor], mask_features: Tensor) -> tuple[Tensor, Tensor]:
        """For one picture. Embeddings (queries, width), and the logits of masks (queries, h, w) at a stride of 4."""
        views = []
        for features, embedding, level in zip(levels, self.level_embed.weight, self.levels, strict=True):
            assert isinstance(level, Level)
            values = tokens_of(features) + embedding
            # Resizing is linear, so the features can be resized once in place of each layer's masks.
            views.append((values + level.position, values, level.resize(mask_features[0]).flatten(1)))

        x = self.query_feat.weight[None]
        position = self.query_embed.weight
        for number, cross_attention in enumerate(self.transformer_cross_attention_layers):
            keys, values, coarse_features = views[number % len(views)]
            masks = self.mask_embed(self._summarised(x)) @ coarse_features
            x = cross_attention(x, position, keys, values, _outside_blocked(masks))
            x = self.transformer_self_attention_layers[number](x, position, self.apart)
            x = self.transformer_ffn_layers[number](x)
        queries = self._summarised(x)
        masks = self.mask_embed(queries) @ mask_features[0].flatten(1)
        return queries @ self.class_embed, masks.view(-1, *mask_features.shape[2:])

    def _summarised(self, x: Tensor) -> Tensor:
        """(queries, width). The last becomes a mean of the others, weighted by their likeness to it."""
        queries = self.decoder_norm(x[0])
        unit = functional.normalize(queries.float(), dim=1).to(queries.dtype)
        weights = (unit[-1:] @ unit[:-1].T).softmax(1)
        return torch.cat([queries[:-1], weights @ queries[:-1]])


def _outside_blocked(masks: Tensor) -> Tensor:
    """A query reads only within its mask. One whose mask is empty reads everything."""
    is_blocked = (masks < 0) & (masks.amax(1, keepdim=True) >= 0)
    return BLOCKED * is_blocked.to(masks.dtype)
