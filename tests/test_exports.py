"""What labelling tools export is read as they meant it, or refused by name."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from support.tools import noise_photo, refusal, save, seascape, whitecap, write
from tests import made_up
from whitecap import Dataset, WhitecapError

NAMES = ["boat", "water", "sky"]


def names_in(dataset):
    """The class's name at each pixel of the only source."""
    (source,) = dataset.sources
    return np.array([dataset.ready_classes()[i].name for i in dataset.read_mask(source).ravel()])


@pytest.mark.parametrize("export", made_up.EXPORTS)
def test_an_export_is_read(tmp_path, export):
    export(tmp_path, NAMES)
    dataset = Dataset.open(tmp_path)
    assert np.array_equal(names_in(dataset), np.array(NAMES)[seascape().ravel()])
    assert dataset.read_photo(dataset.sources[0]).shape == (64, 128, 3)
    assert "Name each ?" not in whitecap("inspect", tmp_path)


@pytest.mark.parametrize("export", made_up.EXPORTS)
def test_an_exports_own_class_gets_its_role_from_the_table_that_inspect_writes(tmp_path, export):
    export(tmp_path, ["kraken", "water", "sky"])
    with pytest.raises(WhitecapError, match="no role: 'kraken'"):
        names_in(Dataset.open(tmp_path))
    table = tmp_path / "classes.csv"
    assert "Name each ?" in whitecap("inspect", tmp_path, "-o", table)
    write(table, table.read_text().replace("kraken,,,", "kraken,,object,").replace("0000,,", "0000,object,"))
    assert (names_in(Dataset.open(tmp_path)) == "kraken").sum() == (seascape() == 0).sum()


@pytest.mark.parametrize(
    ("mask", "photo", "value", "name"),
    [
        ("trainannot/0016E5_00390.png", "train/0016E5_00390.png", 3, "road"),
        ("LabeledApproved_full/Seq05VD_f00030_L.png", "701_StillsRaw_full/Seq05VD_f00030.png", (128, 64, 128), "Road"),
    ],
)
def test_camvid_needs_no_table(tmp_path, mask, photo, value, name):
    save(tmp_path / mask, np.full((8, 8, 3), value, np.uint8))
    save(tmp_path / photo, noise_photo((8, 8)))
    dataset = Dataset.open(tmp_path)
    assert (set(names_in(dataset)), dataset.sources[0].photo) == ({name}, tmp_path / photo)


def test_vocs_names_are_not_given_to_other_masks_in_its_folders(tmp_path):
    save(tmp_path / "SegmentationClass/a.png", made_up.paletted(seascape(), made_up.VOC_PALETTE))
    assert "aeroplane" not in whitecap("inspect", tmp_path)


@pytest.mark.parametrize("thing", ["ship", "own hull"])
def test_an_object_lies_on_smaller_scenery_and_a_smaller_object_on_it(tmp_path, thing):
    save(tmp_path / "images/train/a.png", noise_photo((100, 100)))
    boxes = [(0, 0, 0, 1, 0.7), (1, 0, 0.7, 1, 1), (2, 0.1, 0.2, 0.9, 0.9), (3, 0.4, 0.4, 0.5, 0.5)]
    write(tmp_path / "labels/train/a.txt", "\n".join(f"{i} {x} {y} {r} {y} {r} {b} {x} {b}" for i, x, y, r, b in boxes))
    write(tmp_path / "data.yaml", f"names: [sky, water, {thing}, person]")
    dataset = Dataset.open(tmp_path)
    assert dataset.read_mask(dataset.sources[0])[:, 45].tolist() == [0] * 20 + [2] * 20 + [3] * 10 + [2] * 40 + [1] * 10


def test_labelmes_masks_circles_and_ignored_shapes(tmp_path):
    Image.fromarray(np.eye(4, dtype=np.uint8)).save(patch := io.BytesIO(), "PNG")
    shapes = [
        {
            "label": "buoy",
            "shape_type": "mask",
            "points": [[2, 3], [5, 6]],
            "mask": base64.b64encode(patch.getvalue()).decode(),
        },
        {"label": "water", "shape_type": "circle", "points": [[20, 20], [20, 30]]},
        {"label": "__ignore__", "points": [[19, 19], [21, 19], [21, 21], [19, 21]]},
    ]
    write(tmp_path / "a.json", json.dumps({"shapes": shapes, "imageWidth": 40, "imageHeight": 40}))
    write(tmp_path / "labels.txt", "__ignore__\n_background_\nwater\nbuoy\n")
    dataset = Dataset.open(tmp_path)
    mask = dataset.read_mask(dataset.sources[0])
    assert np.argwhere(mask == 2).tolist() == [[3, 2], [4, 3], [5, 4], [6, 5]]
    assert (mask[20, 11], mask[12, 12], mask[20, 20]) == (1, 255, 255)
    write(tmp_path / "labels.txt", "_background_\nwater\n")
    with pytest.raises(WhitecapError, match="holds the class 'buoy'"):
        Dataset.open(tmp_path).read_mask(dataset.sources[0])


def test_one_damaged_labelme_file_fails_alone(tmp_path):
    made_up.labelme_json(tmp_path, NAMES)
    save(tmp_path / "b.png", noise_photo((64, 128)))
    write(tmp_path / "b.json", "")
    assert "1 sources cannot be read" in refusal("inspect", tmp_path)


def test_two_coco_files_for_one_photo_need_a_choice(tmp_path):
    save(tmp_path / "images/a.jpg", noise_photo((64, 128)))
    for name in ("anna", "ben", "ben_old"):
        write(tmp_path / f"annotations/{name}.json", json.dumps(made_up.coco_fields(NAMES)))
    assert "name the right one with --masks" in refusal("inspect", tmp_path)
    (source,) = Dataset.open(tmp_path, masks=tmp_path / "annotations/ben.json").sources
    assert (source.name, source.photo.name) == ("annotations/ben.json/a.jpg", "a.jpg")


def test_a_table_must_not_renumber_cocos_classes(tmp_path):
    made_up.roboflow_coco(tmp_path, NAMES)
    assert "'water' has the id 2" in refusal("inspect", tmp_path, "--classes", "lars")


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"images/a.jpg": "", "masks/task-1-annotation-1-by-1-tag-sky-0.png": ""}, "Label Studio"),
        ({"task-12-annotation-3-by-a@example.org-labels-water-0.png": ""}, "Label Studio"),
        ({"meta.json": "{}", "set/img/a.jpg": "", "set/ann/a.jpg.json": '{"objects": []}'}, "Supervisely"),
        ({"a.jpg": "", "annotations/train.json": json.dumps(made_up.panoptic_fields(NAMES))}, "panoptic format"),
        ({"a_json/img.png": "", "a_json/label.png": "", "a_json/label_names.txt": ""}, "labelme's export of one"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, files, fault):
    for name, text in files.items():
        write(tmp_path / name, text)
    assert fault in refusal("inspect", tmp_path)
