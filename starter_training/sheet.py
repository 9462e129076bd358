"""Makes the README's picture from a demo's output: `python -m training.sheet whitecap-demo`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from whitecap.datasets.records import read_records
from whitecap.recipes import STARTERS

PANEL = (224, 168)
MASK_COLOURS = np.uint8([(70, 70, 70), (40, 110, 170), (200, 225, 245)])


def panels(folder: Path, source: Image.Image, name: str) -> list[np.ndarray]:
    made = [Image.open(folder / one["image"]) for one in read_records(folder) if one["source"] == f"masks/{name}.png"]
    return [np.asarray(picture.resize(PANEL, Image.Resampling.LANCZOS)) for picture in (source, *made)]


if __name__ == "__main__":
    demo, scenes, rows = Path(sys.argv[1]), STARTERS / "scenes", []
    for name in ("headland", "harbour"):
        mask = Image.fromarray(MASK_COLOURS[Image.open(scenes / f"marine/masks/{name}.png")])
        rows.append(panels(demo / "marine", mask, name))
    first, second = (
        panels(demo / "snow", Image.open(scenes / f"snow/images/{n}.png"), n) for n in ("track-0", "track-1")
    )
    rows.append(first + second[:2])
    Image.fromarray(np.vstack([np.hstack(row) for row in rows])).save("docs/starter-sheet.jpg", quality=88)
