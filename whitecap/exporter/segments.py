"""The networks, cut into consecutive segments that share no weight.

A segment maps named tensors to named tensors. Rows are samples up to the first cross-attention,
since nothing before it sees the prompt. From there on they are branches: `sample_of_branch` says
which sample each one continues.

In the largest self-attention, keys and values come only from the tokens that `key_tokens` lists.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from whitecap.bundle.graphs import CONTROLNET, KEY_TOKENS
from whitecap.checkpoints.conditioners import is_adapter

Tensors = Mapping[str, Tensor]
Axes = dict[int, str]  # the symbol of each axis that varies
PICTURE: Axes = {2: "height", 3: "width"}
Layer = nn.ModuleList  # a ResNet block, then a transformer where the level has them


class Segment(nn.Module):
    on_device = True  # whether its results go to other graphs, or back to numpy

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        raise NotImplementedError

    def dynamic_axes(self, name: str) -> Axes:
        """Of its input or output `name`."""
        return {}


class DenoiserSegment(Segment):
    def dynamic_axes(self, name: str) -> Axes:
        if name in ("timestep", "time", "control_scale"):
            return {}
        if name == KEY_TOKENS:
            return {0: "key_height", 1: "key_width"}
        if name in ("text", "sample_of_branch"):
            return {0: "branches"}
        is_before_the_prompt = name in ("condition", "hint", "latent", "skip_0", "residual_of_skip_0")
        is_before_the_prompt |= name.startswith("feature_")
        return {0: "samples" if is_before_the_prompt else "branches"} | PICTURE


class VaeSegment(Segment):
    on_device = False

    def dynamic_axes(self, name: str) -> Axes:
        return PICTURE


class TextEncoder(Segment):
    on_device = False

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        return {"text_embedding": self.encoder(given["token_ids"]).last_hidden_state}


class VaeEncoder(VaeSegment):
    """Pixels in -1..1 to the scaled mean of the posterior."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(vae.encoder, vae.quant_conv)
        self.scale = vae.config.scaling_factor

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        return {"latent": self.layers(given["pixels"]).chunk(2, dim=1)[0] * self.scale}


class VaeDecoder(VaeSegment):
    """Its pixels are not clamped: on some engines that would turn NaN into a colour."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(getattr(vae, "post_quant_conv", nn.Identity()), vae.decoder)
        self.scale = vae.config.scaling_factor

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        return {"pixels": self.layers(given["latent"] / self.scale)}


class ConditionEncoder(DenoiserSegment):
    def __init__(self, controlnet: Any) -> None:
        super().__init__()
        self.embedding = controlnet.controlnet_cond_embedding
        self.takes_bgr = controlnet.config.controlnet_conditioning_channel_order == "bgr"

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        condition = given["condition"]
        return {"hint": self.embedding(condition.flip(1) if self.takes_bgr else condition)}


class Adapter(DenoiserSegment):
    """T2I-Adapter: a feature map for each of the UNet's levels."""

    def __init__(self, adapter: Any) -> None:
        super().__init__()
        self.adapter = adapter

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        return {f"feature_{level}": feature for level, feature in enumerate(self.adapter(given["condition"]))}


class Stem(DenoiserSegment):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.time_embedding, self.conv_in = network.time_embedding, network.conv_in
        waves = network.time_proj
        self.waves = waves.num_channels, waves.flip_sin_to_cos, waves.downscale_freq_shift

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        hidden = self.conv_in(given["latent"])
        waves = get_timestep_embedding(given["timestep"], *self.waves)  # in fp32: angles reach 1000
        return {"time": self.time_embedding(waves.to(hidden.dtype)), "skip_0": hidden}


class Down(DenoiserSegment):
    """Down blocks, from the skip numbered `start`. With `middle` it goes on to the bottom.

    With an adapter, `level` is that of the first block, and each block takes its level's features.
    """

    def __init__(self, blocks: Sequence[Any], start: int, middle: Any = None, level: int | None = None) -> None:
        super().__init__()
        self.level = level
        self.blocks, self.start, self.middle = nn.ModuleList(blocks), start, middle

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        hidden, time = given[f"skip_{self.start}"], given["time"]
        rows = given["sample_of_branch"] if self.start == 0 else None  # None once rows are branches
        skips = []
        blocks: Any = self.blocks
        for depth, block in enumerate(blocks):
            for resnet, *transformers in _layers(block):
                hidden = resnet(hidden, time)
                for transformer in transformers:
                    hidden, rows = _transform(transformer, hidden, given, rows), None
                skips.append(_branch(hidden, rows))
            if self.level is not None:
                feature = given[f"feature_{self.level + depth}"] * given["control_scale"]
                hidden = hidden + _branch(feature, given["sample_of_branch"] if rows is None else None)
                skips[-1] = _branch(hidden, rows)
            for downsample in block.downsamplers or ():
                hidden = downsample(hidden)
                skips.append(_branch(hidden, rows))
        results = {f"skip_{index}": skip for index, skip in enumerate(skips, self.start + 1)}
        if self.middle is not None:
            results["middle"] = self.middle(skips[-1], time, given["text"])
        return results


class Control(DenoiserSegment):
    """ControlNet: a residual for each of the UNet's skips, and one for its middle."""

    def __init__(self, controlnet: Any) -> None:
        super().__init__()
        self.stem, self.down = Stem(controlnet), Down(controlnet.down_blocks, 0, controlnet.mid_block)
        self.projections = nn.ModuleList([*controlnet.controlnet_down_blocks, controlnet.controlnet_mid_block])

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        stem = self.stem(given)
        stem["skip_0"] = stem["skip_0"] + given["hint"]
        prompt = {name: given[name] for name in ("text", "sample_of_branch", "key_tokens")}
        features = {"skip_0": stem["skip_0"], **self.down(stem | prompt)}
        return {
            f"residual_of_{name}": project(feature) * given["control_scale"]
            for (name, feature), project in zip(features.items(), self.projections, strict=True)
        }


class Up(DenoiserSegment):
    """Up layers, each of which takes one skip. `steps` pairs a skip's name with its layers."""

    def __init__(self, steps: Sequence[tuple[str, Layer, nn.Module]], takes: str, gives: str, controlled: bool) -> None:
        super().__init__()
        self.skips = [skip for skip, _, _ in steps]
        self.layers = nn.ModuleList(layer for _, layer, _ in steps)
        self.endings = nn.ModuleList(ending for _, _, ending in steps)
        self.takes, self.gives, self.controlled = takes, gives, controlled
        self.on_device = gives != "prediction"

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        def steered(name: str) -> Tensor:
            skip = given[name] + given[f"residual_of_{name}"] if self.controlled else given[name]
            return _branch(skip, given["sample_of_branch"] if name == "skip_0" else None)

        hidden = steered("middle") if self.takes == "middle" else given[self.takes]
        layers: Any = self.layers
        for skip, (resnet, *transformers), ending in zip(self.skips, layers, self.endings, strict=True):
            hidden = resnet(torch.cat([hidden, steered(skip)], dim=1), given["time"])
            for transformer in transformers:
                hidden = _transform(transformer, hidden, given, None)
            hidden = ending(hidden)
        return {self.gives: hidden}


def denoiser_segments(unet: Any, conditioner: Any | None) -> dict[str, Segment]:
    """In the order of one call. The deep cuts keep each segment's weights under 1 GB in fp16."""
    has_adapter = is_adapter(conditioner)
    controlnet = None if has_adapter else conditioner
    level = largest_attention_level(unet)
    for network in filter(None, (unet, controlnet)):
        for index, block in [*enumerate(network.down_blocks), *enumerate(getattr(network, "up_blocks", [])[::-1])]:
            for transformer in getattr(block, "attentions", ()):
                transformer.pools_keys = index == level
    skip_numbers = count(sum(len(block.resnets) for block in unet.up_blocks) - 1, -1)
    blocks = []
    for block in unet.up_blocks:
        layers = _layers(block)
        output = [unet.conv_norm_out, unet.conv_act, unet.conv_out]
        endings = [*[nn.Sequential()] * (len(layers) - 1), nn.Sequential(*(block.upsamplers or output))]
        blocks.append([(f"skip_{next(skip_numbers)}", *step) for step in zip(layers, endings, strict=True)])
    deepest, *inner, outermost = blocks
    ups = {
        "unet_bottom": deepest,
        "unet_up": [step for block in inner for step in block],
        "unet_tail": outermost[:-1],
        "unet_last": outermost[-1:],
    }
    segments: dict[str, Segment] = dict.fromkeys(CONTROLNET.each_step, Control(controlnet)) if controlnet else {}
    segments["unet_stem"] = Stem(unet)
    segments["unet_head"] = Down(unet.down_blocks[:1], 0, level=0 if has_adapter else None)
    segments["unet_down"] = Down(unet.down_blocks[1:], len(outermost), unet.mid_block, 1 if has_adapter else None)
    takes = "middle"
    for name, steps in ups.items():
        if steps:
            gives = "prediction" if name == "unet_last" else f"after_{name}"
            segments[name], takes = Up(steps, takes, gives, controlnet is not None), gives
    return segments


def largest_attention_level(unet: Any) -> int:
    """Level 0 has the latent's size, and each further one half the one before."""
    return next(level for level, block in enumerate(unet.down_blocks) if hasattr(block, "attentions"))


def _layers(block: Any) -> list[Layer]:
    kinds = [block.resnets, *([block.attentions] if hasattr(block, "attentions") else [])]
    return [nn.ModuleList(layer) for layer in zip(*kinds, strict=True)]


def _branch(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


def _transform(transformer: Any, hidden: Tensor, given: Tensors, rows: Tensor | None) -> Tensor:
    """`Transformer2DModel.forward`, with samples becoming branches where the prompt first enters."""
    tokens, channels = transformer._operate_on_continuous_inputs(hidden)
    for block in transformer.transformer_blocks:
        normed = block.norm1(tokens)
        keys = normed.index_select(1, given["key_tokens"].flatten()) if transformer.pools_keys else normed
        tokens = tokens + block.attn1(normed, keys)
        tokens, hidden, rows = _branch(tokens, rows), _branch(hidden, rows), None
        tokens = tokens + block.attn2(block.norm2(tokens), given["text"])
        tokens = tokens + block.ff(block.norm3(tokens))
    batch, _, height, width = hidden.shape
    output: Tensor = transformer._get_output_for_continuous_inputs(tokens, hidden, batch, height, width, channels)
    return output
