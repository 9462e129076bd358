"""A small real segmenter, DeepLabV3+ on an ImageNet ResNet-18, for measuring what training data teaches."""

from collections.abc import Callable

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageEnhance, ImageFilter
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from whitecap.arrays import Mask, Photo, Size

BACKBONE = "timm/resnet18.a1_in1k"
IGNORE = 255
WIDTH = 64  # channels of the head
RATE = 2e-3
BACKBONE_RATE = 3e-4
MEAN = torch.tensor([124.0, 116.0, 104.0])[:, None, None]
STD = torch.tensor([58.0, 57.0, 57.0])[:, None, None]
Pair = tuple[Image.Image, Image.Image]  # a photo, and its class indices


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        projection = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        self.downsample = projection if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class Backbone(nn.Module):
    """The first three stages, which end at a stride of 16. Its tensors have timm's names."""

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128, 1))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256, 1))
        published = load_file(hf_hub_download(BACKBONE, "model.safetensors"))
        self.load_state_dict({name: published[name] for name in self.state_dict()})
        for early in (self.conv1, self.bn1, self.layer1):
            early.requires_grad_(False)

    def forward(self, x):
        fine = self.layer1(functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1))
        return fine, self.layer3(self.layer2(fine))


def _unit(inputs, outputs, side=1, dilation=1):
    convolution = nn.Conv2d(inputs, outputs, side, padding=dilation * (side // 2), dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU())


class Segmenter(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.backbone = Backbone()
        self.atrous = nn.ModuleList([_unit(256, WIDTH), *(_unit(256, WIDTH, 3, rate) for rate in (2, 4))])
        self.pooled = _unit(256, WIDTH)
        self.merge = _unit(4 * WIDTH, WIDTH // 2)
        self.skip = _unit(64, WIDTH // 2)
        self.head = nn.Sequential(_unit(WIDTH, WIDTH // 2, 3), nn.Conv2d(WIDTH // 2, classes, 1))

    def forward(self, photos):
        """(N, H, W, 3) bytes to logits (N, classes, H, W)."""
        with torch.autocast("cpu", torch.bfloat16):
            fine, coarse = self.backbone((photos.permute(0, 3, 1, 2) - MEAN) / STD)
            pooled = self.pooled(coarse.mean((2, 3), keepdim=True)).expand(-1, -1, *coarse.shape[2:])
            context = self.merge(torch.cat([*(branch(coarse) for branch in self.atrous), pooled], 1))
            context = functional.interpolate(context, fine.shape[2:], mode="bilinear")
            logits = self.head(torch.cat([context, self.skip(fine)], 1))
        return functional.interpolate(logits.float().contiguous(), photos.shape[1:3], mode="bilinear")

    @torch.no_grad()
    def probabilities(self, photos: list[Photo]) -> np.ndarray:
        return np.concatenate([self(torch.from_numpy(np.array(photo))[None]).softmax(1).numpy() for photo in photos])


def train(draw: Callable[[np.random.Generator, int], tuple[Photo, Mask]], steps, batch, seed, classes=3) -> Segmenter:
    """`draw` gives an augmented pair for a row of a batch."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    model = Segmenter(classes).to(memory_format=torch.channels_last)
    head = [one for name, one in model.named_parameters() if not name.startswith("backbone")]
    optimiser = torch.optim.AdamW([{"params": model.backbone.parameters()}, {"params": head}], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [BACKBONE_RATE, RATE], total_steps=steps, pct_start=0.1)
    model.backbone.eval()  # ImageNet's statistics carry over to other waters better than a few batches' do
    average = torch.optim.swa_utils.AveragedModel(model)
    for step in range(steps):
        photos, masks = (
            torch.from_numpy(np.stack(side)) for side in zip(*(draw(rng, row) for row in range(batch)), strict=True)
        )
        loss = functional.cross_entropy(model(photos), masks.long(), ignore_index=IGNORE)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step >= steps // 2 and step % 5 == 0:  # the mean of many steps' weights depends far less on the seed
            average.update_parameters(model)
    return average.module.eval()


def augmented(pair: Pair, centre: np.ndarray, scale: float, size: Size, rng: np.random.Generator) -> tuple[Photo, Mask]:
    """A turned and maybe mirrored view around `centre`, in other colours, and at times blurred or noisy."""
    angle = np.radians(rng.uniform(-10, 10))
    matrix = (
        np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [rng.choice([-1, 1]), 1] / scale
    )
    affine = np.c_[matrix, centre - matrix @ (np.array(size) / 2)].ravel().tolist()
    photo = pair[0].transform(size, Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    mask = pair[1].transform(size, Image.Transform.AFFINE, affine, fillcolor=IGNORE)
    for enhancer, most in ((ImageEnhance.Brightness, 0.4), (ImageEnhance.Contrast, 0.4), (ImageEnhance.Color, 0.7)):
        photo = enhancer(photo).enhance(rng.uniform(1 - most, 1 + most))
    if rng.random() < 0.25:
        photo = photo.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.5)))
    curves = 255 * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.3, 0.3)) * rng.uniform(0.8, 1.2, (3, 1))
    pixels = np.asarray(photo.point(curves.clip(0, 255).round().astype(int).ravel().tolist()))
    if rng.random() < 0.25:
        pixels = (
            (pixels + rng.uniform(0, 8) * rng.standard_normal(pixels.shape, np.float32)).clip(0, 255).astype(np.uint8)
        )
    return pixels, np.asarray(mask)
