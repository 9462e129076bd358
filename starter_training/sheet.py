"""Makes the README's picture from a demo's output: `python -m starter_training.sheet whitecap-demo`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from whitecap.datasets.records import Record, read_records
from whitecap.recipes import STARTERS

PANEL = (400, 225)
MASK_COLOURS = np.zeros((256, 3), np.uint8)
MASK_COLOURS[:3] = (235, 80, 60), (40, 110, 170), (200, 225, 245)


def samples_of(folder: Path, name: str) -> list[Record]:
    """One of each weather."""
    return list(
        {one.get("weather"): one for one in read_records(folder) if one["source"] == f"masks/{name}.png"}.values()
    )


def row_of(pictures: list[Image.Image]) -> np.ndarray:
    return np.hstack([picture.resize(PANEL, Image.Resampling.LANCZOS) for picture in pictures])


if __name__ == "__main__":
    demo, scenes, rows = Path(sys.argv[1]), STARTERS / "scenes", []
    for name in ("harbour", "headland"):
        first, second, *_ = samples_of(demo / "marine", name)
        label = Image.fromarray(MASK_COLOURS[Image.open(demo / "marine" / second["mask"])])
        made = [Image.open(demo / "marine" / one["image"]) for one in (first, second)]
        rows.append(row_of([Image.open(scenes / f"marine/images/{name}.jpg"), *made, label]))
    snow = []
    for name in ("track-0", "track-1"):
        snow += [scenes / f"snow/images/{name}.png", demo / "snow" / samples_of(demo / "snow", name)[0]["image"]]
    rows.append(row_of([*map(Image.open, snow)]))
    Image.fromarray(np.vstack(rows)).save("docs/starter-sheet.jpg", quality=88)
