"""The segmenters of the marine paper's Table 1, as miniatures with random weights."""

import json

import numpy as np
import pytest
import torch

import whitecap as package
from support import checkpoints
from support.tools import QUICK, marine_dataset, read, refusal, save, whitecap
from whitecap.training import trainer
from whitecap.training.mask2former import mask2former_on
from whitecap.training.sam_adapter import high_frequencies, sam_adapter_on

MINIATURES = {"mask2former": checkpoints.miniature_mask2former, "sam-adapter": checkpoints.miniature_sam}


def coloured(folder, count, flip):
    """A class can be told by its colour, and by nothing else."""
    for path in sorted(marine_dataset(folder, count).glob("masks/*")):
        mask = np.roll(read(path)[::flip], 8 * int(path.stem), axis=0)
        save(path, mask)
        save(folder / "images" / path.name, np.uint8([(230, 20, 20), (20, 20, 150), (240, 250, 240)])[mask])
    return folder


@pytest.mark.parametrize("kind", MINIATURES)
def test_each_trains_resumes_is_scored_and_saved(marine_bundle, tmp_path, monkeypatch, kind):
    train, test = coloured(tmp_path / "train", 6, 1), coloured(tmp_path / "test", 2, -1)
    whitecap("run", marine_bundle, train, "-o", tmp_path / "made", *QUICK, "--limit", 1)
    command = ["evaluate", "--segmenter", kind, "--backbone", MINIATURES[kind](tmp_path / "backbone"), "--json"]
    command += ["--train", train, "--generated", tmp_path / "made", "--test", test, "--seeds", 2, "--steps", 4]
    monkeypatch.setattr(trainer, "SAVE_EVERY", 2)
    save_model = trainer.SegmenterTrainer.save
    monkeypatch.setattr(trainer.SegmenterTrainer, "save", lambda *_: None)
    unbroken = json.loads(whitecap(*command, "-o", tmp_path / "unbroken"))

    def until_the_third_step(stage, done, total):
        if stage == "Training and testing" and done > 0.6:
            raise KeyboardInterrupt

    options = {"segmenter": kind, "backbone": command[4], "seeds": 2, "steps": 4, "progress": until_the_third_step}
    with pytest.raises(KeyboardInterrupt):
        package.evaluate(None, train, [tmp_path / "made"], test, tmp_path / "resumed", **options)
    (checkpoint,) = tmp_path.glob("resumed/trainings/*")
    assert list(torch.load(checkpoint)["losses"]) == [0, 2]
    monkeypatch.setattr(trainer.SegmenterTrainer, "save", lambda *given: given[3] == "classical" and save_model(*given))
    resumed = json.loads(whitecap(*command, "-o", tmp_path / "resumed"))
    assert resumed["results"] == unbroken["results"]
    weights = [
        torch.load(tmp_path / name / "trainings" / checkpoint.name)["weights"] for name in ("resumed", "unbroken")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert "mIoU" in whitecap(
        "evaluate", "--model", resumed["models"]["classical"], "--test", test, "-o", tmp_path / "own"
    )


@pytest.mark.parametrize(("kind", "load"), [("mask2former", mask2former_on), ("sam-adapter", sam_adapter_on)])
def test_each_can_learn_one_picture_and_no_ignored_pixel_counts(tmp_path, kind, load):
    network = load(str(MINIATURES[kind](tmp_path)))[0](3)
    labels = torch.arange(3).repeat_interleave(32).expand(1, 64, -1).clone()
    image = torch.eye(3)[labels].permute(0, 3, 1, 2)
    labels[:, :24] = 255
    optimiser = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], 3e-3)
    for _ in range(60):
        optimiser.zero_grad()
        network.loss(image, labels).backward()
        optimiser.step()
    assert (network(image).argmax(1) == labels)[:, 24:].float().mean() > 0.9
    assert network.loss(image, torch.full_like(labels, 255)).isfinite()


def test_backbones_keep_their_weights_and_the_wrong_kind_is_refused(tmp_path):
    new_network, pretrained = mask2former_on(str(checkpoints.miniature_resnet(tmp_path / "resnet")))
    weights = new_network(3).whole.model.state_dict()
    assert all(torch.equal(weights[name], tensor) for name, tensor in pretrained.items())
    sam = sam_adapter_on(str(checkpoints.miniature_sam(tmp_path / "sam")))[0](5)
    assert sam(torch.rand(2, 3, 50, 70)).shape == (2, 5, 50, 70)
    assert not any(weight.requires_grad for weight in sam.encoder.parameters())
    for load, wrong in ((mask2former_on, "sam"), (sam_adapter_on, "resnet")):
        with pytest.raises(package.WhitecapError, match="in transformers' form"):
            load(str(tmp_path / wrong))
    assert "segmenter" in refusal("evaluate", "--test", tmp_path, "--segmenter", "unet")


def test_high_frequencies_are_the_fourier_transforms():
    image = torch.rand(1, 3, 32, 48, generator=torch.Generator().manual_seed(0))
    spectrum = np.fft.fftshift(np.fft.fft2(image), axes=(2, 3))
    spectrum[..., 8:25, 12:37] = 0
    assert np.abs(np.fft.ifft2(np.fft.ifftshift(spectrum, axes=(2, 3))) - high_frequencies(image).numpy()).max() < 1e-4
