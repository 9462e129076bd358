"""`--layout source`: a sample in its source's folders, name pattern and mask encoding."""

import os
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from whitecap.arrays import Mask, Photo
from whitecap.datasets.class_files import table_with_rows_for
from whitecap.datasets.classes import ClassTable, Colour, free_colour
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.images import opened
from whitecap.datasets.layouts import without_ending
from whitecap.datasets.mask_files import unpack
from whitecap.datasets.provenance import marked_file
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError

VARIANT_MARK = "_wc"  # before the variant's number, so that samples can be copied in among their sources


class SourceLayoutWriter:
    """`classes` are the output's: the dataset's, and those that a run adds."""

    def __init__(self, dataset: Dataset, classes: ClassTable) -> None:
        if not all(isinstance(source.mask, Path) for source in dataset.sources):
            raise WhitecapError(
                "--layout source needs masks that are image files: outlines cannot hold ignored pixels."
            )
        self._dataset = dataset
        self._added = classes.beyond(dataset.classes)
        self._encoding = dataset.encoding
        self._colours = _class_colours(classes) if self._encoding.kind == "colours" else None
        self._classes = classes
        first = dataset.sources[0]
        root = Path(os.path.abspath(str(first.mask))).parents[first.name.count("/")]  # noqa: PTH100  links stay links
        files = (file for source in dataset.sources for file in (source.mask, source.photo) if isinstance(file, Path))
        self._root = Path(os.path.commonpath([root, *map(os.path.abspath, {file.parent for file in files})]))

    def table_files(self) -> dict[str, str]:
        """The dataset's own class table, in its own form and place, with the classes that had to be added."""
        path = Path(self._dataset.classes_from)
        if not path.is_file() or path.name == "classes.csv":
            return {}
        place = self._below_root(path)
        return {path.name if ".." in place.parts else str(place): table_with_rows_for(path, self._added)}

    def files(self, source: Source, variant: int, image: Photo, mask: Mask) -> dict[str, tuple[str, bytes]]:
        """The mask's and the image's path and content."""
        assert isinstance(source.mask, Path)
        stem, mark = source.mask.stem, f"{VARIANT_MARK}{variant:03d}"
        if isinstance(source.photo, Path):
            shared = stem if source.photo.stem.startswith(stem) else without_ending(stem, "mask")
            photo_path = self._marked(source.photo, shared, mark)
        else:
            shared = without_ending(stem, "mask") or stem
            photo_path = PurePosixPath("images", *self._below_root(source.mask).parent.parts[1:], f"{shared}{mark}.png")
        mask_path = self._marked(source.mask, shared, mark)
        with opened(source.mask) as original:
            encoded = self._encoded_like(original, mask)
        return {
            "mask": (str(mask_path), marked_file(encoded, mask_path.suffix, str(self._encoding))),
            "image": (str(photo_path), marked_file(Image.fromarray(image), photo_path.suffix)),
        }

    def _below_root(self, path: Path) -> PurePosixPath:
        return PurePosixPath(Path(os.path.relpath(path, self._root)).as_posix())

    def _marked(self, path: Path, shared: str, mark: str) -> PurePosixPath:
        return self._below_root(path).with_name(f"{shared}{mark}{path.name[len(shared) :]}")

    def _encoded_like(self, original: Image.Image, mask: Mask) -> Image.Image:
        if original.mode in ("P", "PA"):
            image = Image.fromarray(mask)  # its indices are ids, whichever way the palette is read
            image.putpalette(self._palette(original).tobytes())
            return image
        if self._colours is not None:
            coloured = self._colours[mask]
            stays_grey = original.mode in ("1", "L", "LA") and (coloured == coloured[..., :1]).all()
            image = Image.fromarray(coloured[..., 0] if stays_grey else coloured)
            return image.convert("RGBA") if original.mode == "RGBA" else image
        if original.mode.startswith("I"):
            return Image.fromarray(mask.astype(np.uint16))
        return Image.fromarray(mask).convert(original.mode if original.mode in ("LA", "RGB", "RGBA") else "L")

    def _palette(self, original: Image.Image) -> NDArray[np.uint8]:
        """No class's colour stands twice, so that a reader that goes by colour tells them apart too."""
        if self._encoding.kind == "ids":
            return np.arange(256, dtype=np.uint8)[:, None].repeat(3, axis=1)
        if self._colours is not None:
            return self._colours
        own = np.array(original.getpalette(), np.uint8).reshape(-1, 3).tolist()
        entries = {index: (r, g, b) for index, (r, g, b) in enumerate(own)}
        entries |= {index: unpack(colour) for index, colour in self._encoding.palette.items()}
        colours: dict[int, Colour] = {}
        for one in sorted(self._classes, key=lambda one: one.id):
            if one.id in entries and entries[one.id] not in colours.values():
                colours[one.id] = entries[one.id]
            else:
                colours[one.id] = free_colour(one, {*entries.values(), *colours.values()})
        palette = np.zeros((256, 3), np.uint8)
        for index, colour in (entries | colours).items():
            palette[index] = colour
        return palette


def _class_colours(classes: ClassTable) -> NDArray[np.uint8]:
    """(256, 3). Ids that are no class get a colour that is none either."""
    taken = [one.colour for one in classes if one.colour]
    for one in classes:
        may_be_written = one.id == classes.ignore_id or one.role == "ground"
        if may_be_written and (one.colour is None or taken.count(one.colour) > 1):
            raise WhitecapError(
                f"--layout source writes colour masks here, and the class '{one.name}' has no colour of its own. "
                "Give it one in the class table."
            )
    colours = np.full((256, 3), free_colour(classes.classes[0], set(taken)), np.uint8)
    for one in classes:
        if one.colour:
            colours[one.id] = one.colour
    return colours
