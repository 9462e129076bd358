"""`--layout source` and the lists that loaders read."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from support.tools import MARINE_CLASSES, QUICK, noise_photo, records, refusal, save, seascape, whitecap, write


class ListedLars(torch.utils.data.Dataset):
    """As LaRS's loaders do: a stem on each line names a JPEG and a PNG."""

    def __init__(self, split):
        self.split = split
        self.stems = [line.strip() for line in (split / "image_list.txt").read_text().splitlines()]

    def __len__(self):
        return len(self.stems)

    def __getitem__(self, index):
        files = f"images/{self.stems[index]}.jpg", f"semantic_masks/{self.stems[index]}.png"
        return tuple(torch.from_numpy(np.array(Image.open(self.split / name))) for name in files)


def test_a_loader_follows_lars_list_through_vetoes_deletions_and_merges(marine_bundle, data, tmp_path):
    def loaded(folder):
        batches = list(torch.utils.data.DataLoader(ListedLars(folder)))
        assert all(
            image.shape == (*mask.shape, 3) and set(mask.unique().tolist()) <= {0, 1, 2, 255} for image, mask in batches
        )
        return len(batches)

    out = tmp_path / "out"
    command = "run", marine_bundle, data / "lars", "--split", "val", *QUICK, "--limit", 4, "--layout", "source", "-o"
    whitecap(*command, out)
    assert loaded(out / "val") == 4
    first, second, *_ = records(out)
    whitecap("veto", out, first["image"])
    assert loaded(out / "val") == 3
    (out / second["image"]).unlink()
    whitecap(*command, out)
    assert loaded(out / "val") == 3
    whitecap("merge", out, "-o", tmp_path / "merged")
    assert loaded(tmp_path / "merged/val") == 3


RELLIS = "00000/pylon_camera_node/{}.jpg", "00000/pylon_camera_node_label_id/{}.png"
VOC = "JPEGImages/{}.jpg", "SegmentationClass/{}.png"


@pytest.mark.parametrize(
    ("photo", "mask", "list_name", "line", "has_list"),
    [
        (*VOC, "ImageSets/Segmentation/train.txt", "{0}", True),
        (*VOC, "ImageSets/Segmentation/train.txt", "{0}", False),
        (*RELLIS, "train.lst", " ".join(RELLIS).replace("{}", "{0}"), True),
        (*RELLIS, "train.lst", " ".join(RELLIS).replace("{}", "{0}"), False),
        ("train/{}.png", "trainannot/{}.png", "train.txt", "/CamVid/train/{0}.png /CamVid/trainannot/{0}.png", True),
        ("images/{}.jpg", "masks/{}m.png", "train_list.txt", "{0}", True),
        (
            "images/1/{}.jpg",
            "masks/1/{}_mask.png",
            "splits/train.txt",
            "images\\1\\{0}.jpg,masks\\1\\{0}_mask.png",
            True,
        ),
    ],
)
def test_lists_keep_their_place_and_form(marine_bundle, tmp_path, photo, mask, list_name, line, has_list):
    data, out = tmp_path / "data", tmp_path / "out"
    for stem in ("1", "10", "2")[: 2 + has_list]:
        save(data / photo.format(stem), noise_photo((64, 128)))
        save(data / mask.format(stem), seascape())
    write(data / "classes.csv", MARINE_CLASSES)
    if has_list:
        write(data / list_name, "\ufeff" + "".join(line.format(stem) + "\r\n" for stem in ("1", "10")))
        write(data / list_name.replace("train", "val"), line.format("2"))
    command = "run", marine_bundle, data, "-o", out, *QUICK, "--layout", "source"
    whitecap(*command)
    assert sorted((out / list_name).read_text().splitlines()) == [line.format(f"{n}_wc000") for n in (10, 1)]
    assert not (out / list_name.replace("train", "val")).exists()

    write(out / list_name, (out / list_name).read_text() + "my own line")
    whitecap("veto", out, mask.format("10"))
    assert (out / list_name).read_text().splitlines() == ["my own line", line.format("1_wc000")]
    (out / list_name).write_text("my own line", "utf-16")
    assert "Save it as UTF-8" in refusal(*command)


def test_every_kind_of_file_that_is_not_mirrored_is_named(marine_bundle, tmp_path):
    train = tmp_path / "data/train"
    for index in range(6):
        save(train / f"images/{index}.jpg", noise_photo((64, 128)))
        for folder in ("semantic_masks", "imus"):
            save(train / f"{folder}/{index}.png", seascape())
    for name in ("image_annotations.json", "panoptic_annotations.json"):
        write(train / name, "{}")
    write(train / "image_list.txt", "0\n")
    shutil.copytree(train / "images", tmp_path / "data/test/images")
    printed = whitecap(
        "run", marine_bundle, tmp_path / "data", "-o", tmp_path / "out", *QUICK, "--layout", "source", "--limit", 1
    )
    kinds = "train/image_annotations.json, train/panoptic_annotations.json, imus/*.png (6 files)"
    assert f"Not mirrored: {kinds}.\n" in printed
