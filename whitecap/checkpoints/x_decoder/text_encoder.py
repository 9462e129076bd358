"""The text encoder. It has CLIP's form and tokenizer, and weights of its own."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from transformers.activations import QuickGELUActivation

from whitecap.checkpoints.x_decoder.layers import BLOCKED, EXPANSION, attended, attention_layer, constant
from whitecap.checkpoints.x_decoder.shape import Shape

EPSILON = 1e-12  # of its norms


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(shape.width, EPSILON)
        self.attn = attention_layer(shape)
        self.ln_2 = nn.LayerNorm(shape.width, EPSILON)
        widen = nn.Linear(shape.width, EXPANSION * shape.width)
        narrow = nn.Linear(EXPANSION * shape.width, shape.width)
        self.mlp = nn.Sequential(OrderedDict(c_fc=widen, gelu=QuickGELUActivation(), c_proj=narrow))

    def forward(self, x: Tensor, causal: Tensor) -> Tensor:
        normed = self.ln_1(x)
        x = x + attended(self.attn, normed, normed, normed, causal)
        output: Tensor = x + self.mlp(self.ln_2(x))
        return output


class TextEncoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.positional_embedding = nn.Parameter(torch.zeros(shape.context, shape.width))
        self.causal = constant(torch.full((shape.context, shape.context), BLOCKED).triu(1))
        self.resblocks = nn.ModuleList(Block(shape) for _ in range(shape.text_layers))
        self.ln_final = nn.LayerNorm(shape.width, EPSILON)
        self.lang_proj = nn.Parameter(torch.zeros(shape.width, shape.width))

    def forward(self, token_ids: Tensor) -> Tensor:
        """(phrases, tokens) to (phrases, width), read at the last token. So the phrases must not be padded."""
        length = token_ids.shape[1]
        x = self.token_embedding(token_ids) + self.positional_embedding[:length]
        for block in self.resblocks:
            x = block(x, self.causal[:length, :length])
        embeddings: Tensor = self.ln_final(x[:, -1]) @ self.lang_proj
        return embeddings
