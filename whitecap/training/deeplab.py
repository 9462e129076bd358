"""A small DeepLabV3+, on the first three stages of an ImageNet ResNet-18."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from whitecap.arrays import Size
from whitecap.checkpoints.hub import Checkpoint
from whitecap.errors import WhitecapError

WEIGHTS_FILE = "model.safetensors"
WIDTH = 64  # channels of the head
MEAN = 0.485, 0.456, 0.406  # ImageNet's
STD = 0.229, 0.224, 0.225


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        projection = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        self.downsample = projection if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return torch.relu(residual + self.downsample(x))


class Backbone(nn.Module):
    """It gives features at strides of 4 and 16. Its tensors have timm's names."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128, 1))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256, 1))
        for early in (self.conv1, self.bn1, self.layer1):
            early.requires_grad_(False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.layer1(functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1))
        return fine, self.layer3(self.layer2(fine))


class DeepLab(nn.Module):
    """It stays in `eval` mode: ImageNet's batch statistics carry over to other waters better than a few batches' do."""

    def __init__(self, classes: int, backbone: dict[str, Tensor]) -> None:
        super().__init__()
        self.backbone = Backbone()
        self.backbone.load_state_dict(backbone)
        self.atrous = nn.ModuleList([_unit(256, WIDTH), *(_unit(256, WIDTH, 3, rate) for rate in (2, 4))])
        self.pooled = _unit(256, WIDTH)
        self.merge = _unit(4 * WIDTH, WIDTH // 2)
        self.skip = _unit(64, WIDTH // 2)
        self.head = nn.Sequential(_unit(WIDTH, WIDTH // 2, 3), nn.Conv2d(WIDTH // 2, classes, 1))
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        """RGB from 0 to 1, (N, 3, H, W), to logits (N, classes, H, W)."""
        mean, std = (image.new_tensor(values)[:, None, None] for values in (MEAN, STD))
        fine, coarse = self.backbone((image - mean) / std)
        pooled = self.pooled(coarse.mean((2, 3), keepdim=True)).expand(-1, -1, *coarse.shape[2:])
        context = self.merge(torch.cat([*(branch(coarse) for branch in self.atrous), pooled], 1))
        context = functional.interpolate(context, fine.shape[2:], mode="bilinear")
        logits = self.head(torch.cat([context, self.skip(fine)], 1))
        return functional.interpolate(logits.float().contiguous(), image.shape[2:], mode="bilinear")


def backbone_weights(name: str) -> dict[str, Tensor]:
    """From a Hub id or a folder, as timm publishes a ResNet-18."""
    checkpoint = Checkpoint.named("--backbone", name)
    with checkpoint.explained():
        folder = Path(checkpoint.location)
        is_local = folder.is_dir()
        published = load_file(
            folder / WEIGHTS_FILE
            if is_local
            else hf_hub_download(checkpoint.location, WEIGHTS_FILE, **checkpoint.where())
        )
    wanted = Backbone().state_dict()
    if any(key not in published or published[key].shape != tensor.shape for key, tensor in wanted.items()):
        raise WhitecapError(f"--backbone {name} is not a ResNet-18 with timm's names for its weights.")
    return {key: published[key] for key in wanted}


def _unit(inputs: int, outputs: int, side: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, padding=dilation * (side // 2), dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU())


def onnx_of(network: nn.Module, size: Size, names: Sequence[str]) -> bytes:
    """Under the contract for a user's own segmenter."""
    scores = nn.Sequential(network, nn.Softmax(1)).cpu().eval()
    example = torch.zeros(1, 3, size.height, size.width)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(scores, (example,), input_names=["image"], output_names=["scores"], verbose=False)
    assert program is not None
    program.model.metadata_props["classes"] = ",".join(name.replace(",", " ") for name in names)
    return bytes(program.model_proto.SerializeToString())
