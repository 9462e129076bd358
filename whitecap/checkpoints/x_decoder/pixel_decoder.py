"""The pixel decoder: a transformer on the coarsest features, then a feature pyramid."""

from torch import Tensor, nn
from torch.nn import functional

from whitecap.checkpoints.x_decoder.layers import EXPANSION, attended, attention_layer, constant, positions, tokens_of
from whitecap.checkpoints.x_decoder.shape import Shape

GROUPS = 32
COARSEST = 32  # stride


class NormedConvolution(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__(inputs, outputs, side, padding=side // 2, bias=False)
        self.norm = nn.GroupNorm(GROUPS, outputs)

    def forward(self, input: Tensor) -> Tensor:
        normed: Tensor = self.norm(super().forward(input))
        return normed


class EncoderLayer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.self_attn = attention_layer(shape)
        self.norm1 = nn.LayerNorm(shape.width)
        self.linear1 = nn.Linear(shape.width, EXPANSION * shape.width)
        self.linear2 = nn.Linear(EXPANSION * shape.width, shape.width)
        self.norm2 = nn.LayerNorm(shape.width)

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        placed = x + position
        x = self.norm1(x + attended(self.self_attn, placed, placed, x))
        output: Tensor = self.norm2(x + self.linear2(self.linear1(x).relu()))
        return output


class PixelDecoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        *finer, coarsest = shape.stage_widths
        self.input_proj = nn.Conv2d(coarsest, shape.width, 1)
        self.position = constant(positions(shape.side // COARSEST, shape.width))
        self.encoder_layers = nn.ModuleList(EncoderLayer(shape) for _ in range(shape.encoder_layers))
        for number, width in enumerate(finer, 1):
            self.add_module(f"adapter_{number}", NormedConvolution(width, shape.width, 1))
        for number in range(1, len(shape.depths) + 1):
            self.add_module(f"layer_{number}", NormedConvolution(shape.width, shape.width, 3))
        self.mask_features = nn.Conv2d(shape.width, shape.width, 3, padding=1)

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Maps at strides of 32, 16 and 8 for the queries to read, and one at 4 that their masks are made from."""
        x = self.input_proj(features[-1])
        tokens = tokens_of(x)
        for layer in self.encoder_layers:
            tokens = layer(tokens, self.position)
        x = tokens.transpose(1, 2).reshape(x.shape)
        levels: list[Tensor] = []
        for number in range(len(features), 0, -1):
            if levels:
                lateral = self.get_submodule(f"adapter_{number}")(features[number - 1])
                x = lateral + functional.interpolate(x, scale_factor=2)
            x = self.get_submodule(f"layer_{number}")(x).relu()
            levels.append(x)
        return levels[:-1], self.mask_features(x)
