"""The page of an evaluation: its verdict, its tables and its worst frames."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from whitecap.arrays import Mask
from whitecap.datasets.classes import ClassTable, LabelClass
from whitecap.files import make_folder, write_whole
from whitecap.report.page import TEMPLATES
from whitecap.report.previews import as_jpeg, overlay_colours

if TYPE_CHECKING:
    from whitecap.evaluation.result import Evaluation


class ShownFrame(NamedTuple):
    name: str
    caption: str
    photo: Image.Image
    masks: Mapping[str, Mask]  # its label, and what each segmenter found, as indices of the classes


def write_evaluation(
    folder: Path, evaluation: Evaluation, frames: Sequence[ShownFrame], classes: Sequence[LabelClass]
) -> Path:
    """The page is named after its content, so it replaces no other evaluation's."""
    colours = overlay_colours(ClassTable(tuple(replace(one, id=row, colour=None) for row, one in enumerate(classes))))
    palette = np.zeros((256, 3), np.uint8)
    palette[list(colours)] = list(colours.values())

    def panels(frame: ShownFrame) -> dict[str, str]:
        return {name: as_jpeg(np.asarray(frame.photo) // 2 + palette[mask] // 2) for name, mask in frame.masks.items()}

    page = TEMPLATES.get_template("evaluation.html").render(
        evaluation=evaluation,
        colours={one.name: f"#{bytes(colours[row]).hex()}" for row, one in enumerate(classes)},
        frames=[(frame, panels(frame)) for frame in frames],
    )
    content = page.encode(errors="replace")
    path = folder / f"evaluation-{hashlib.sha256(content).hexdigest()[:8]}.html"
    make_folder(folder)
    write_whole(path, content)
    return path
