"""Other tools' annotation formats in, and `--layout source` out."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from support.tools import (
    MARINE_CLASSES,
    QUICK,
    noise_photo,
    read,
    read_photo,
    records,
    refusal,
    save,
    seascape,
    whitecap,
    write,
)
from tests import made_up
from tests.made_up import ENCODINGS
from whitecap import Dataset, Source, inspect, read_classes, run


def only_mask(folder, **options):
    dataset = Dataset.open(folder, **options)
    return dataset.read_ids(dataset.sources[-1], dataset.classes), dataset


@pytest.mark.parametrize(
    "file", ["coco_instances/annotations/instances_val.json", "coco_stuff/annotations/stuff_val.json"]
)
def test_coco_polygons_and_run_lengths(data, file):
    path = data / "formats/coco" / file
    (mask, dataset), theirs = only_mask(path.parents[1], split="all"), COCO(path)
    wanted = np.full((10, 5), 255)
    for annotation in sorted(theirs.anns.values(), key=lambda one: -one["area"]):
        wanted[theirs.annToMask(annotation) > 0] = annotation["category_id"]
    assert np.array_equal(mask, wanted)
    assert (dataset.sources[-1].photo.name, dataset.classes[2].name) == ("b.jpg", "b")


def test_coco_keeps_to_the_train_split_and_refuses_boxes(data):
    assert [source.name for source in Dataset.open(data / "formats/coco/coco_stuff").sources] == [
        "annotations/stuff_train.json/a.jpg"
    ]
    assert "Boxes alone are no segmentation labels" in inspect(data / "formats/coco/coco_instances").faults[0]


def nothing_placed(folder):
    """So that a sample's label is its source's."""
    return "--recipe", write(folder / "recipe.toml", "composite.placed_objects = 0")


def test_a_coco_dataset_runs(marine_bundle, tmp_path):
    outlines = {
        1: [0, 0, 128, 0, 128, 32, 0, 32],
        2: [0, 32, 128, 32, 128, 64, 0, 64],
        3: [40, 40, 70, 40, 70, 56, 40, 56],
    }
    fields = {
        "images": [{"id": 7, "file_name": "día.png", "width": 128, "height": 64}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(["Sky", "Water", "Boat"], 1)],
        "annotations": [{"image_id": 7, "category_id": key, "segmentation": [outlines[key]]} for key in (3, 1, 2)],
    }
    write(tmp_path / "data/_annotations.coco.json", "\ufeff" + json.dumps(fields))
    save(tmp_path / "data/día.png", noise_photo((64, 128)))
    whitecap("run", marine_bundle, tmp_path / "data", "-o", tmp_path / "out", *QUICK, *nothing_placed(tmp_path))
    assert np.bincount(read(tmp_path / "out" / records(tmp_path / "out")[0]["mask"]).ravel()).tolist() == [
        0,
        4096,
        4096 - 480,
        480,
    ]
    assert "outlines cannot hold" in refusal(
        "run", marine_bundle, tmp_path / "data", "-o", tmp_path / "b", *QUICK, "--layout", "source"
    )


def test_yolo_polygons(data):
    mask, dataset = only_mask(data / "formats/yolo-seg")
    assert (dataset.sources[0].name, dataset.classes[4].name, mask.shape) == ("labels/train/1.txt", "label_4", (10, 15))
    assert (mask[1, 4], mask[6, 5], mask[8, 12]) == (2, 4, 255)


def test_yolo_boxes_are_refused(data, tmp_path):
    shutil.copytree(data / "formats/yolo-seg", tmp_path / "yolo", copy_function=shutil.copyfile)
    write(tmp_path / "yolo/labels/train/1.txt", "2 0.5 0.5 0.2 0.2\n")
    assert "Boxes cannot be used" in refusal("inspect", tmp_path / "yolo")
    write(tmp_path / "yolo/labels/train/1.txt", "")  # YOLO's way to say that a photo shows no object
    assert (only_mask(tmp_path / "yolo")[0] == 255).all()


def test_voc_and_cvat(data):
    mask, dataset = only_mask(data / "formats/voc/voc_dataset1")
    assert {dataset.classes[value].name for value in np.unique(mask)} == {"bicycle"}
    theirs = read_classes(data / "formats/voc/voc_dataset2/labelmap.txt")
    assert [one.colour for one in theirs][:21] == [one.colour for one in dataset.classes][:21]


def test_mmsegmentations_palette_masks(data):
    found = inspect(data / "formats/mmseg")
    assert (sum(source.photo is not None for source in found.dataset.sources), set(found.shares)) == (5, {0, 1, 2, 3})


@pytest.mark.parametrize("folder", ["goose", "formats/exif", "formats/voc/voc_dataset2"])
def test_folders_without_labels_are_refused(data, folder):
    assert "No masks were found" in refusal("inspect", data / folder)


def test_a_real_exif_photo_is_read_upright(data):
    assert read_photo(Source("x", seascape(), data / "formats/exif/Landscape_6.jpg")).shape == (1200, 1800, 3)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_source_layout_keeps_folders_names_and_encoding(marine_bundle, tmp_path, encoding):
    source = save(tmp_path / "data/train/labels/day 1/x_label.png", ENCODINGS[encoding](seascape()))
    save(tmp_path / "data/train/images/day 1/x.JPG", noise_photo((64, 128)))
    write(
        tmp_path / "data/labelmap.txt",
        "# label:color_rgb:parts:actions\nboat:255,0,0::\nwater:0,0,255::\nsky:0,255,255::",
    )
    options = *QUICK, *nothing_placed(tmp_path), "--layout", "source", "--count", 2
    whitecap("run", marine_bundle, tmp_path / "data", "-o", tmp_path / "out", *options)
    out = tmp_path / "out/train"
    assert sorted(path.name for path in out.glob("*/day 1/*")) == [
        "x_wc000.JPG",
        "x_wc000_label.png",
        "x_wc001.JPG",
        "x_wc001_label.png",
    ]
    made, original = Image.open(out / "labels/day 1/x_wc001_label.png"), Image.open(source)
    assert (made.mode, Image.open(out / "images/day 1/x_wc001.JPG").format) == (original.mode, "JPEG")
    if "reordered" in encoding:
        made, original = made.convert("RGB"), original.convert("RGB")
    assert np.array_equal(made, original)
    assert (tmp_path / "out/labelmap.txt").read_text().endswith("sky:0,255,255::\nignore:0,0,0::\n")


def test_lossless_webp_is_mirrored_without_loss(marine_bundle, tmp_path):
    write(tmp_path / "data/classes.csv", MARINE_CLASSES)
    save(tmp_path / "data/masks/a.webp", seascape(), lossless=True)
    save(tmp_path / "data/images/a.webp", noise_photo((64, 128)), lossless=True)
    options = {"size": "128x64", "steps": 1, "filter": False, "layout": "source"}
    (sample,) = run(marine_bundle, tmp_path / "data", tmp_path / "out", **options)
    assert np.array_equal(read(tmp_path / "out/images/a_wc000.webp"), sample.image)
    assert np.array_equal(read(tmp_path / "out/masks/a_wc000.webp")[..., 0], sample.mask)


@pytest.mark.parametrize("export", [made_up.roboflow_masks, made_up.labelme_voc, made_up.supervisely, made_up.camvid])
def test_a_mirrored_exports_own_table_reads_its_new_classes(snow_bundle, tmp_path, export):
    export(tmp_path / "data", ["boat", "grass", "sky"])
    options = {"steps": 1, "filter": False, "layout": "source", "recipe": "sand"}
    samples = run(snow_bundle, tmp_path / "data", tmp_path / "out", **options)
    (sample,) = samples
    (tmp_path / "out/classes.csv").unlink()
    mask, dataset = only_mask(tmp_path / "out")
    for class_id in np.unique(sample.mask):
        (found,) = np.unique(mask[sample.mask == class_id])
        assert dataset.classes[found].name == samples.classes[class_id].name
    assert {"sand", "ignore"} <= {samples.classes[class_id].name for class_id in np.unique(sample.mask)}


def test_the_source_layout_declares_snow_in_rugds_own_colour_map(own_filter_bundle, data, tmp_path):
    whitecap(
        "run",
        own_filter_bundle,
        data / "rugd",
        "-o",
        tmp_path,
        "--steps",
        1,
        "--limit",
        1,
        "--layout",
        "source",
        "--no-filter",
    )
    assert (tmp_path / "RUGD_annotation-colormap.txt").read_text().endswith("\n25 snow 255 255 255\n")
    assert (read(tmp_path / "annotations/creek_00001_wc000.png") == 255).all(axis=2).mean() > 0.05
    assert (tmp_path / "images/creek_00001_wc000.png").exists()


def test_the_source_layout_of_mastr1325_reads_back_as_mastr1325(marine_bundle, data, tmp_path):
    whitecap(
        "run", marine_bundle, data / "mastr1325-layout", "-o", tmp_path, *QUICK, "--limit", 1, "--layout", "source"
    )
    (source,) = Dataset.open(tmp_path).sources
    assert (source.name, source.photo.name) == ("MaSTr1325_masks_512x384/0001_wc000m.png", "0001_wc000.jpg")
