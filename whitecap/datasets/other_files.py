"""The files in a dataset's folder that belong to no source."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from whitecap.datasets.folder_names import parse_name
from whitecap.datasets.layouts import OTHER_VIEWS
from whitecap.datasets.listing import Folder
from whitecap.datasets.sources import Source

FEW = 4  # files of one kind, which are each named


def unlabelled_photos(folders: Sequence[Folder], sources: Sequence[Source]) -> list[Path]:
    """The pictures that lie beside the sources' photos, or in a folder for photos, and have no label."""
    photos = _names_by_folder(source.photo for source in sources)
    masks = _names_by_folder(source.mask for source in sources)
    found = []
    for folder in folders:
        place = _place(folder.path)
        if folder.kind == "photo" or place in photos:
            used = photos.get(place, set()) | masks.get(place, set())
            found += [folder.path / name for name in folder.pictures if name not in used]
    return [path for path in found if not path.stem.lower().endswith(OTHER_VIEWS)]


def kinds_of_other_files(
    folders: Sequence[Folder], sources: Sequence[Source], known_paths: Collection[Path], known_names: Collection[str]
) -> list[str]:
    """Such as `imus/*.png (1325 files)`. Photos and masks in folders without a source are of no other kind."""
    used = _names_by_folder(picture for source in sources for picture in (source.mask, source.photo))
    kinds = defaultdict(list)
    for folder in folders:
        names = [name for name in folder.other_files if name not in known_names]
        names = [name for name in names if folder.path / name not in known_paths]
        if own := used.get(_place(folder.path)):
            names += [name for name in folder.pictures if name not in own]
        elif folder.kind == "other" or not (folder.kind or folder.split):
            names += folder.pictures
        telling = [part for part in folder.parts if parse_name(part).kind] or folder.parts
        for name in names:
            kinds[f"{telling[-1]}/" if telling else "", Path(name).suffix].append(name)
    described = []
    for (place, suffix), names in kinds.items():
        if len(set(names)) > FEW:
            described.append(f"{place}*{suffix} ({len(names)} files)")
        else:
            described += [place + name for name in dict.fromkeys(names)]
    return described


def _names_by_folder(pictures: Iterable[object]) -> dict[str, set[str]]:
    names = defaultdict(set)
    for picture in pictures:
        if isinstance(picture, Path):
            folder, name = os.path.split(picture)
            names[folder].add(name)
    return {_place(folder): within for folder, within in names.items()}


def _place(folder: str | Path) -> str:
    return os.path.abspath(folder)  # noqa: PTH100  links stay links
