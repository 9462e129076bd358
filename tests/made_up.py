"""Small datasets in the encodings and export formats of other tools. Each export holds `seascape()` as its label."""

import json

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from support.tools import noise_photo, save, seascape, write

COLOURS = np.array([(255, 0, 0), (0, 0, 255), (0, 255, 255)], np.uint8)
VOC_PALETTE = [(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0)]


def paletted(indices, palette):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(palette).ravel().tolist())
    return image


ENCODINGS = {
    "grey": lambda ids: ids,
    "16-bit": lambda ids: ids.astype(np.uint16),
    "grey with alpha": lambda ids: Image.fromarray(ids).convert("LA"),
    "grey in RGB": lambda ids: Image.fromarray(ids).convert("RGB"),
    "RGB": lambda ids: COLOURS[ids],
    "RGBA": lambda ids: Image.fromarray(COLOURS[ids]).convert("RGBA"),
    "palette of other colours": lambda ids: paletted(ids, VOC_PALETTE[:3]),
    "palette, reordered by an optimiser": lambda ids: paletted(2 - ids, COLOURS[::-1]),
    "grey palette, reordered": lambda ids: paletted(2 - ids, [(2, 2, 2), (1, 1, 1), (0, 0, 0)]),
}


def roboflow_masks(root, names):
    rows = "".join(f"\n{index}, {name}" for index, name in enumerate(["background", "my-project", *names]))
    for split in ("train", "valid"):
        save(root / f"{split}/a_jpg.rf.{split[0]}07.jpg", noise_photo((64, 128)))
        save(root / f"{split}/a_jpg.rf.{split[0]}07_mask.png", seascape() + 2)
        write(root / f"{split}/_classes.csv", f"Pixel Value, Class{rows}")
    write(root / "README.roboflow.txt", "")


def coco_fields(names, file_name="a.jpg"):
    annotations = []
    for index in range(3):
        runs = coco.encode(np.asfortranarray(seascape() == index, np.uint8))
        segmentation = runs | {"counts": runs["counts"].decode()}
        annotations.append({"image_id": 0, "category_id": index + 1, "segmentation": segmentation})
    return {
        "images": [{"id": 0, "file_name": file_name, "width": 128, "height": 64}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(["my-project", *names])],
        "annotations": annotations,
    }


def roboflow_coco(root, names):
    for split in ("train", "valid", "test"):
        save(root / split / "a.jpg", noise_photo((64, 128)))
        write(root / split / "_annotations.coco.json", json.dumps(coco_fields(names)))


def panoptic_fields(names):
    segments = {"image_id": 0, "file_name": "a.png", "segments_info": [{"id": 7, "category_id": 1}]}
    return coco_fields(names) | {"annotations": [segments]}


def coco_beside_panoptic(root, names):
    save(root / "train2017/a.jpg", noise_photo((64, 128)))
    save(root / "annotations/panoptic_train2017/a.png", noise_photo((64, 128)))
    write(root / "annotations/instances_train2017.json", json.dumps(coco_fields(names)))
    write(root / "annotations/panoptic_train2017.json", json.dumps(panoptic_fields(names)))


def labelme_json(root, names):
    """The objects are listed first, so drawing in the file's order would cover them."""
    shapes = [
        (0, "rectangle", [[41, 33], [0, 16]]),
        (0, "polygon", [[64, 40], [95, 40], [95, 55], [64, 55]]),
        (1, "polygon", [[0, 32], [127, 32], [127, 63], [0, 63]]),
        (2, "rectangle", [[0, 0], [127, 31]]),
    ]
    fields = {"imagePath": "..\\before renaming.jpg", "imageData": None, "imageWidth": 128, "imageHeight": 64}
    fields["shapes"] = [{"label": names[i], "shape_type": kind, "points": points} for i, kind, points in shapes]
    save(root / "a.png", noise_photo((64, 128)))
    write(root / "a.json", json.dumps(fields))


def labelme_voc(root, names):
    save(root / "JPEGImages/2011_000003.jpg", noise_photo((64, 128)))
    save(root / "SegmentationClass/2011_000003.png", paletted(seascape() + 1, VOC_PALETTE))
    save(root / "SegmentationClassVisualization/2011_000003.jpg", noise_photo((64, 128)))
    write(root / "class_names.txt", "\n".join(["_background_", *names]))


def supervisely(root, names):
    save(root / "set/img/a.jpg", noise_photo((64, 128)))
    save(root / "set/masks_machine/a.png", np.dstack([seascape() + 1] * 3))
    save(root / "set/masks_human/a.png", noise_photo((64, 256)))
    save(root / "set/masks_instances/a/boat_1.png", seascape())
    write(root / "set/ann/a.jpg.json", '{"size": {}, "objects": []}')
    write(root / "obj_class_to_machine_color.json", json.dumps({name: [i] * 3 for i, name in enumerate(names, 1)}))


def camvid(root, names):
    for split in ("train", "test"):
        save(root / split / "0001TP_006690.png", noise_photo((64, 128)))
        save(root / f"{split}_labels/0001TP_006690_L.png", COLOURS[seascape()])
    write(root / "label_colors.txt", "".join("{} {} {}\t\t{}\n".format(*COLOURS[i], names[i]) for i in range(3)))


EXPORTS = [roboflow_masks, roboflow_coco, coco_beside_panoptic, labelme_json, labelme_voc, supervisely, camvid]
