"""The backbone: focal modulation, with two depthwise convolutions in each block and its norms after the sums."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from whitecap.checkpoints.x_decoder.layers import EXPANSION
from whitecap.checkpoints.x_decoder.shape import Shape

FOCAL_KERNELS = (3, 5, 7)


class Modulation(nn.Module):
    """In place of attention: each pixel is multiplied by a gated sum of ever wider contexts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.parts = [width, width, len(FOCAL_KERNELS) + 1]
        self.f = nn.Linear(width, sum(self.parts))
        self.focal_layers = nn.ModuleList(
            nn.Sequential(_depthwise(width, side, bias=False), nn.GELU()) for side in FOCAL_KERNELS
        )
        self.h = nn.Conv2d(width, width, 1)
        self.proj = nn.Linear(width, width)

    def forward(self, pixels: Tensor) -> Tensor:
        """Channels come last, here and in `Block`."""
        query, context, gates = _channels_first(self.f(pixels)).split(self.parts, dim=1)  # type: ignore[no-untyped-call]
        contexts = []
        for layer in self.focal_layers:
            context = layer(context)
            contexts.append(context)
        contexts.append(functional.gelu(context.mean((2, 3), keepdim=True)))
        gated = sum(one * gate for one, gate in zip(contexts, gates.split(1, dim=1), strict=True))
        modulated: Tensor = self.proj(_channels_last(query * self.h(gated / len(contexts))))
        return modulated


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dw1 = _depthwise(width, 3)
        self.modulation = Modulation(width)
        self.gamma_1 = nn.Parameter(torch.ones(width))
        self.norm1 = nn.LayerNorm(width)
        self.dw2 = _depthwise(width, 3)
        hidden = EXPANSION * width
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, hidden), gelu=nn.GELU(), fc2=nn.Linear(hidden, width))
        )
        self.gamma_2 = nn.Parameter(torch.ones(width))
        self.norm2 = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + _channels_last(self.dw1(_channels_first(x)))
        x = self.norm1(x + self.gamma_1 * self.modulation(x))
        x = x + _channels_last(self.dw2(_channels_first(x)))
        output: Tensor = self.norm2(x + self.gamma_2 * self.mlp(x))
        return output


class Reduction(nn.Module):
    def __init__(self, inputs: int, outputs: int, side: int, stride: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(inputs, outputs, side, stride, padding=side // 2)
        self.norm = nn.LayerNorm(outputs)

    def forward(self, feature_map: Tensor) -> Tensor:
        pixels: Tensor = self.norm(_channels_last(self.proj(feature_map)))
        return pixels


class Stage(nn.Module):
    def __init__(self, width: int, depth: int, is_last: bool) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.downsample = None if is_last else Reduction(width, 2 * width, 3, 2)


class Backbone(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.patch_embed = Reduction(3, shape.stem_width, 7, 4)
        self.layers = nn.ModuleList()
        for number, (width, depth) in enumerate(zip(shape.stage_widths, shape.depths, strict=True)):
            self.layers.append(Stage(width, depth, is_last=number == len(shape.depths) - 1))
            self.add_module(f"norm{number}", nn.LayerNorm(width))

    def forward(self, image: Tensor) -> list[Tensor]:
        """Feature maps at strides of 4, 8, 16 and 32."""
        x = self.patch_embed(image)
        features = []
        for number, stage in enumerate(self.layers):
            assert isinstance(stage, Stage)
            x = stage.blocks(x)
            features.append(_channels_first(self.get_submodule(f"norm{number}")(x)))
            if stage.downsample:
                x = stage.downsample(_channels_first(x))
        return features


def _depthwise(width: int, side: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(width, width, side, padding=side // 2, groups=width, bias=bias)


def _channels_first(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)


def _channels_last(feature_map: Tensor) -> Tensor:
    return feature_map.permute(0, 2, 3, 1)
