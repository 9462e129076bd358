"""Draws the scenes that `whitecap demo` runs on."""

from pathlib import Path

import numpy as np
from PIL import Image

from starter_training import rendered_seascapes
from starter_training.seascapes import OBSTACLE, SKY, WATER
from support import landscapes

# The shore's height as a share of the picture's, and whether it has houses.
MARINE = {"headland": (0.2, False), "harbour": (0.16, True), "far-coast": (0.04, False), "village": (0.24, True)}


def draw_scenes(folder: Path) -> None:
    for part in ("marine/masks", "marine/images", "snow/masks", "snow/images"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for index, (name, shore) in enumerate(MARINE.items()):
        photo, mask = rendered_seascapes.draw(np.random.default_rng([3, index]), *shore)
        Image.fromarray(photo).save(folder / f"marine/images/{name}.jpg", quality=88)
        Image.fromarray(mask).save(folder / f"marine/masks/{name}.png")
    (folder / "marine/classes.csv").write_text(f"id,name\n{OBSTACLE},obstacle\n{WATER},water\n{SKY},sky\n")
    for index in range(4):
        scene = landscapes.draw(np.random.default_rng([4, index]))
        Image.fromarray(scene.photo).save(folder / f"snow/images/track-{index}.png")
        Image.fromarray(scene.mask).save(folder / f"snow/masks/track-{index}.png")
    rows = [f"{index},{name}\n" for name, index in landscapes.ID.items() if name not in landscapes.SURFACES]
    (folder / "snow/classes.csv").write_text("id,name\n" + "".join(rows))
