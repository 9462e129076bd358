"""Which files are labels, whose photo each has, and which split is used. No picture is read here."""

import json

import pytest

from support.tools import refusal, write
from whitecap import Dataset, WhitecapError

FRAMES = ["images/a.jpg", "masks/a.png", "images/b.jpg", "masks/b.png"]


def pairs(root, names, **options):
    for name in names:
        write(root / name, "")
    found = Dataset.open(root, **options).sources
    return [(one.name, one.photo and one.photo.relative_to(root).as_posix()) for one in found]


@pytest.mark.parametrize(
    ("masks", "photos"),
    [
        ("{}_masks", "{}_images"),
        ("{}annot", "{}"),
        ("{}_labels", "{}"),
        ("Masks-{}", "Images-{}"),
        ("{}_set/gt", "{}_set/img"),
        ("{}Set/Labels", "{}Set/Photos"),
        ("labels/{}2017", "images/{}2017"),
        ("harbour {} data/masks", "harbour {} data/images"),
        ("test_project/{}/masks", "test_project/{}/images"),
        ("train_val/{}/train_station/masks", "train_val/{}/train_station/images"),
    ],
)
@pytest.mark.parametrize(
    "splits", [("train", "val", "test"), ("Training", "Validation", "Testing"), ("TRAIN", "VALID", "TEST")]
)
def test_a_split_in_any_folders_name(tmp_path, masks, photos, splits):
    names = [f"{folder.format(split)}/0.png" for split in splits for folder in (masks, photos)]
    assert pairs(tmp_path, names) == [tuple(names[:2])]
    assert pairs(tmp_path, names, split="val") == [tuple(names[2:4])]
    assert "Left out 2 masks that are not in the train split: 1 in test, 1 in val." in Dataset.open(tmp_path).notes


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "a\n"},
        {"VAL.TXT": "\ufeffB.JPG\r\n"},
        {"splits/test_list.txt": "/somewhere/else/images/b.jpg /somewhere/else/masks/b.png"},
        {"ImageSets/Segmentation/trainval.txt": "a\nb", "ImageSets/Segmentation/val.txt": "b"},
        {"ImageSets/Segmentation/train.txt": "a", "ImageSets/Main/train.txt": "a\nb"},
        {"lists/Train.lst": "images\\a.jpg\nimages\\b.jpg", "lists/Valid.lst": "images\\b.jpg"},
        {"train.csv": "image,mask\nimages/a.jpg,masks/a.png"},
        {"metadata.csv": "image_id;Split\na;train\nb;Valid"},
        {"splits.json": json.dumps({"training": ["a.jpg"], "validation": [{"image": "./images/b.jpg"}]})},
        {"split.yaml": "a: train\nb: test"},
    ],
)
def test_a_split_in_a_list(tmp_path, lists):
    for name, text in lists.items():
        write(tmp_path / name, text)
    assert pairs(tmp_path, FRAMES) == [("masks/a.png", "images/a.jpg")]
    assert len(Dataset.open(tmp_path, masks=tmp_path / "masks").sources) == 1
    assert len(Dataset.open(tmp_path, split="all").sources) == 2


@pytest.mark.parametrize("line", ["day2/images/0.jpg", "day2/0", "day2"])
def test_a_list_tells_recordings_with_the_same_frame_names_apart(tmp_path, line):
    write(tmp_path / "val.txt", line)
    assert pairs(tmp_path, ["day1/masks/0.png", "day2/masks/0.png"]) == [("day1/masks/0.png", None)]


def test_lists_beside_the_folder_that_was_named_count(tmp_path):
    write(tmp_path / "val.txt", "b")
    pairs(tmp_path, FRAMES)
    assert [source.name for source in Dataset.open(None, masks=tmp_path / "masks").sources] == ["a.png"]


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("val.txt", "b".encode("utf-16"), "not UTF-8"),
        ("val.txt", b"frame two", "names none"),
        ("frames.csv", "image,split\nb,val".encode("utf-16"), "not UTF-8"),
        ("frames.csv", b"image,split\na,0\nb,1", "holds none of train"),
    ],
)
def test_a_list_that_is_not_understood_is_not_passed_over(tmp_path, name, content, fault):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(WhitecapError, match=fault):
        pairs(tmp_path, FRAMES)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ([*FRAMES[:2], "val_images/a.jpg", "val_masks/a.png"], [("masks/a.png", "images/a.jpg")]),
        (["train/a.jpg", "val/b.jpg", "labels/a.png", "labels/b.png"], [("labels/a.png", "train/a.jpg")]),
        (["images/a.jpg", "images/b.jpg", "train_gt/a.png", "val_gt/b.png"], [("train_gt/a.png", "images/a.jpg")]),
        (["imagesTr/a.png", "labelsTr/a.png", "labelsTs/a.png"], [("labelsTr/a.png", "imagesTr/a.png")]),
        (["masks/ADE_train_1.png", "masks/ADE_val_1.png"], [("masks/ADE_train_1.png", None)]),
        (
            ["masks/test.png", "masks/valley/contest.png"],
            [("masks/test.png", None), ("masks/valley/contest.png", None)],
        ),
        (
            ["train_masks/a.png", "train_masks/b.png", "train_images/a.jpg", "val_images/b.jpg"],
            [("train_masks/a.png", "train_images/a.jpg"), ("train_masks/b.png", None)],
        ),
        (
            ["day1_masks/a.png", "day1_images/a.jpg", "day2_masks/a.png", "day2_images/a.jpg"],
            [("day1_masks/a.png", "day1_images/a.jpg"), ("day2_masks/a.png", "day2_images/a.jpg")],
        ),
        (["images/a.png", "images/a_mask.png"], [("images/a_mask.png", "images/a.png")]),
        (
            ["x.png-mask-semantic/a.jpg", "x.png-mask-semantic/a_mask.png"],
            [("x.png-mask-semantic/a_mask.png", "x.png-mask-semantic/a.jpg")],
        ),
    ],
)
def test_pairs_stay_within_their_split(tmp_path, names, wanted):
    assert pairs(tmp_path, names) == wanted


@pytest.mark.parametrize(
    "other",
    ["masks_old/a.png", "predicted_masks/a.png", "masks/backup/a.png", "previews/masks/a.png", "masks/a - Copy.png"],
)
def test_old_predicted_and_preview_masks_are_never_labels(tmp_path, other):
    assert pairs(tmp_path, [*FRAMES[:2], other]) == [("masks/a.png", "images/a.jpg")]
    assert Dataset.open(tmp_path).notes[-1].startswith("Passed over")
    (tmp_path / "masks/a.png").unlink()
    assert "No masks were found" in refusal("inspect", tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        [*FRAMES, "labels/a.png"],
        [*FRAMES, "masks_v2/c.png"],
        [*FRAMES, "masks/v2/a.png"],
        [*FRAMES, "masks/a_mask.png"],
        [*FRAMES, "masks/a.tif"],
        ["masks/a.png", "labels/a.png"],
        ["input/a.png", "target/a.png"],
    ],
)
def test_two_candidates_for_a_label_are_asked_about(tmp_path, names):
    with pytest.raises(WhitecapError, match=r"could be the label.* --masks"):
        pairs(tmp_path, names)


def test_halves_of_two_splits_are_refused(tmp_path):
    masks, images = write(tmp_path / "train_masks/a.png", "").parent, write(tmp_path / "val/images/a.png", "").parent
    assert "of the val split" in refusal("inspect", "--masks", masks, "--images", images)


def test_the_way_to_another_split_is_named(tmp_path):
    with pytest.raises(WhitecapError, match="pass --split val"):
        pairs(tmp_path, ["val_masks/a.png"])
    assert Dataset.open(tmp_path / "val_masks").notes == ("Used the val split, which was named.",)
