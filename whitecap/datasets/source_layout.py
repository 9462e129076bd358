"""`--layout source`: a sample in its source's folders, name pattern and mask encoding."""

import os
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from whitecap.arrays import Mask
from whitecap.datasets.class_files import table_with_rows_for
from whitecap.datasets.classes import ClassTable, Colour, free_colour
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.folder_names import TRAIN
from whitecap.datasets.images import opened
from whitecap.datasets.layouts import without_ending
from whitecap.datasets.list_files import LARS_LIST, lines_by_source, usual_lines, with_mark
from whitecap.datasets.listing import list_folders
from whitecap.datasets.mask_files import unpack
from whitecap.datasets.other_files import kinds_of_other_files
from whitecap.datasets.provenance import marked_file, marked_png
from whitecap.datasets.run_file import CLASSES_FILE
from whitecap.datasets.sample import Sample
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError

VARIANT_MARK = "_wc"  # before the variant's number, so that samples can be copied in among their sources
TIFF = (".tif", ".tiff")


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
        self._folders = list_folders(root)
        lines = lines_by_source(dataset.sources, root, self._folders)
        self._lines = {source.mask: lines[source.name] for source in dataset.sources if source.name in lines}

    def table_files(self) -> dict[str, str]:
        """The dataset's own class table, in its own form and place, with the classes that had to be added."""
        path = Path(self._dataset.classes_from)
        if not path.is_file() or path.name == "classes.csv":
            return {}
        place = self._below_root(path)
        return {path.name if ".." in place.parts else str(place): table_with_rows_for(path, self._added)}

    def files(self, source: Source, sample: Sample) -> dict[str, tuple[str, bytes]]:
        """Each picture's path and content."""
        assert isinstance(source.mask, Path)
        assert sample.image is not None
        assert sample.mask is not None
        photo_path, mask_path = self._paths(source, sample.variant)
        with opened(source.mask) as original:
            encoded = self._encoded_like(original, sample.mask)
        photo = Image.fromarray(sample.image)
        files = {}
        # Their ending is no picture's, so that a loader that searches every folder passes them over.
        if self._encoding.kind != "ids" or encoded.mode.startswith("I") or mask_path.suffix.lower() in TIFF:
            files["mask_view"] = f".views/{sample.name}.mask", marked_png(sample.mask)
        if photo_path.suffix.lower() in TIFF:
            files["image_view"] = f".views/{sample.name}.image", marked_file(photo, ".jpg")
        files["mask"] = str(mask_path), marked_file(encoded, mask_path.suffix, str(self._encoding))
        files["image"] = str(photo_path), marked_file(photo, photo_path.suffix)
        return files

    def list_lines(self, source: Source, variant: int) -> dict[str, str]:
        """The lists that should name the sample, and its line in each."""
        assert isinstance(source.mask, Path)
        own = {self._below_root(path): line for path, line in self._lines.get(source.mask, {}).items()}
        stem, mark = _shared_stem(source), _mark(variant)
        lines = {str(path): with_mark(line, stem, mark) for path, line in own.items() if ".." not in path.parts}
        return lines | dict(usual_lines(*self._paths(source, variant), source.split or TRAIN, bool(lines)))

    def not_mirrored(self) -> list[str]:
        """Each kind of the dataset's files that the output has nothing for."""
        lists = {path for lines in self._lines.values() for path in lines}
        names = {CLASSES_FILE, LARS_LIST, Path(self._dataset.classes_from).name}
        return kinds_of_other_files(self._folders, self._dataset.sources, lists, names)

    def _paths(self, source: Source, variant: int) -> tuple[PurePosixPath, PurePosixPath]:
        """The image's and the mask's."""
        assert isinstance(source.mask, Path)
        shared, mark = _shared_stem(source), _mark(variant)
        if isinstance(source.photo, Path):
            photo_path = self._marked(source.photo, shared, mark)
        else:
            photo_path = PurePosixPath("images", *self._below_root(source.mask).parent.parts[1:], f"{shared}{mark}.png")
        return photo_path, self._marked(source.mask, shared, mark)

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


def _shared_stem(source: Source) -> str:
    assert isinstance(source.mask, Path)
    stem = source.mask.stem
    if isinstance(source.photo, Path):
        return stem if source.photo.stem.startswith(stem) else without_ending(stem, "mask")
    return without_ending(stem, "mask") or stem


def _mark(variant: int) -> str:
    return f"{VARIANT_MARK}{variant:03d}"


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
