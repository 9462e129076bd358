"""`--layout source`: a sample in its source's folders, name pattern and mask encoding."""

import io
import os
import re
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from whitecap.arrays import Mask, Photo
from whitecap.datasets.class_files import table_with_rows_for
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.layouts import without_ending
from whitecap.datasets.masks import label_values
from whitecap.datasets.sources import Source, opened
from whitecap.errors import WhitecapError

MARK = "_wc"  # before the variant's number, so that samples can be copied in among their sources
MARKED = re.compile(rf"{MARK}\d{{3,}}")


class Mirror:
    def __init__(self, dataset: Dataset, classes: ClassTable) -> None:
        if not all(isinstance(source.mask, Path) for source in dataset.sources):
            raise WhitecapError(
                "--layout source needs masks that are image files: outlines cannot hold ignored pixels."
            )
        self._dataset, self._classes = dataset, classes
        folders = {file.parent for s in dataset.sources for file in (s.mask, s.photo) if isinstance(file, Path)}
        first = dataset.sources[0]
        root = Path(os.path.abspath(str(first.mask))).parents[first.name.count("/")]  # noqa: PTH100  links stay links
        self._root = Path(os.path.commonpath([root, *map(os.path.abspath, folders)]))

    def table_files(self) -> dict[str, str]:
        """The dataset's own class table, in its own form, with the classes that had to be added."""
        path = Path(self._dataset.classes_from)
        if not path.is_file() or path.name == "classes.csv":
            return {}
        added = [one for one in self._classes if one.id not in {own.id for own in self._dataset.classes}]
        return {path.name: table_with_rows_for(path, added)}

    def files(self, source: Source, variant: int, image: Photo, mask: Mask) -> dict[str, tuple[str, bytes]]:
        """The mask's and the image's path and content."""
        assert isinstance(source.mask, Path)
        stem = source.mask.stem
        if isinstance(source.photo, Path):
            shared = stem if source.photo.stem.startswith(stem) else without_ending(stem, "mask")
            photo = self._marked(source.photo, shared, variant)
        else:
            shared = without_ending(stem, "mask") or stem
            below = self._marked(source.mask, shared, variant).parent.parts[1:]
            photo = PurePosixPath("images", *below, f"{stem}{MARK}{variant:03d}.png".replace(stem, shared, 1))
        label = self._marked(source.mask, shared, variant)
        with opened(source.mask) as original:
            encoded = self._encoded_like(original, mask)
        return {"mask": _saved(encoded, label, lossless=True), "image": _saved(Image.fromarray(image), photo)}

    def _marked(self, path: Path, shared: str, variant: int) -> PurePosixPath:
        below = PurePosixPath(Path(os.path.relpath(path, self._root)).as_posix())
        return below.with_name(f"{shared}{MARK}{variant:03d}{path.name[len(shared) :]}")

    def _encoded_like(self, original: Image.Image, mask: Mask) -> Image.Image:
        colours = np.zeros((256, 3), np.uint8)
        for one in self._classes:
            colours[one.id] = one.colour or (255, 255, 255)
        if original.mode == "P":
            return self._paletted(original, mask, colours)
        if label_values(original, self._classes)[1]:
            return Image.fromarray(colours[mask]).convert(original.mode)
        if original.mode.startswith("I"):
            return Image.fromarray(mask.astype(np.uint16))
        return Image.fromarray(mask).convert("L" if original.mode == "1" else original.mode)

    def _paletted(self, original: Image.Image, mask: Mask, colours: np.ndarray) -> Image.Image:
        """Indices are ids. The palette is the source's where its indices are ids too."""
        values, are_colours = label_values(original, self._classes)
        if not are_colours and np.array_equal(values, np.asarray(original)):
            own = np.array(original.getpalette(), np.uint8).reshape(-1, 3)
            colours[: len(own)] = own
        elif not are_colours:
            colours[:] = np.arange(256)[:, None]
        image = Image.fromarray(mask)
        image.putpalette(colours.tobytes())
        return image


def _saved(image: Image.Image, path: PurePosixPath, **options: bool) -> tuple[str, bytes]:
    kind = Image.registered_extensions()[path.suffix.lower()]
    settings = {"PNG": {"compress_level": 1}, "JPEG": {"quality": 95, "subsampling": 0}}.get(kind, options)
    image.save(file := io.BytesIO(), kind, **settings)
    return str(path), file.getvalue()
