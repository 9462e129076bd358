"""Draws the scenes that `whitecap demo` runs on."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from starter_training.seascapes import OBSTACLE, SIZE, SKY, WATER
from support import landscapes

# The horizon's height at the left and right, then the outlines of obstacles.
MARINE = {
    "headland": ((88, 92), [[(0, 52), (30, 46), (70, 58), (105, 72), (150, 90), (150, 94), (0, 98)]]),
    "harbour": (
        (100, 94),
        [
            [(110, 97), (110, 80), (140, 80), (140, 58), (165, 58), (165, 76),
             (200, 72), (200, 50), (226, 50), (226, 70), (256, 68), (256, 104)],
            [(28, 122), (44, 122), (46, 108), (66, 108), (72, 120), (92, 116), (84, 136), (32, 136)],
        ],
    ),
    "far-coast": ((112, 84), [[(0, 100), (50, 88), (110, 86), (170, 72), (220, 70), (256, 62), (256, 86), (0, 114)]]),
    "ship": ((82, 82), [[(70, 68), (84, 68), (84, 46), (104, 46), (104, 64), (196, 62), (186, 94), (74, 94)]]),
}  # fmt: skip


def draw_scenes(folder: Path) -> None:
    for part in ("marine/masks", "snow/masks", "snow/images"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for name, ((left, right), outlines) in MARINE.items():
        pen = ImageDraw.Draw(mask := Image.new("L", SIZE, SKY))
        pen.polygon([(0, left), (SIZE[0], right), SIZE, (0, SIZE[1])], WATER)
        for outline in outlines:
            pen.polygon(outline, OBSTACLE)
        mask.save(folder / f"marine/masks/{name}.png")
    (folder / "marine/classes.csv").write_text(f"id,name\n{OBSTACLE},obstacle\n{WATER},water\n{SKY},sky\n")
    for index in range(4):
        scene = landscapes.draw(np.random.default_rng([4, index]))
        Image.fromarray(scene.photo).save(folder / f"snow/images/track-{index}.png")
        Image.fromarray(scene.mask).save(folder / f"snow/masks/track-{index}.png")
    rows = [f"{index},{name}\n" for name, index in landscapes.ID.items() if name not in landscapes.SURFACES]
    (folder / "snow/classes.csv").write_text("id,name\n" + "".join(rows))
