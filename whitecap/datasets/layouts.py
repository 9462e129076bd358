"""Tells masks from photos, and pairs them, by the names of folders and the ends of file names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from whitecap.datasets.listing import File, Folder, pictures_in
from whitecap.errors import WhitecapError

# What a dataset appends to the stem that a mask and its photo share.
MASK_ENDINGS = ("_gtfine_labelids", "_gtfine_labeltrainids", "_labelids", "_mask", "-mask", "_label", "_seg", "_gt")
ENDINGS = {
    "mask": (*MASK_ENDINGS, "_l", "m"),  # CamVid's and MaSTr1325's, which a photo's name may end in too
    "photo": ("_leftimg8bit", "_windshield_vis", "_front", "_camera_left", "_realsense", "_image", "_img"),
}
OTHER_VIEWS = ("_color", "_instanceids", "_nir")  # of a frame, beside the ones that we read
NOT_A_LABEL = re.compile(r"[ _.-](old|bak|backup|copy|pred|predicted|prediction|preview|overlay|viz)[ \d()]*$", re.I)
JPEG = (".jpg", ".jpeg")


class Pair(NamedTuple):
    mask: File
    photo: File | None

    @property
    def split(self) -> str | None:
        return self.mask.folder.split or (self.photo.folder.split if self.photo else None)


def masks_and_photos(folders: Sequence[Folder], root_holds_masks: bool) -> tuple[list[File], list[File]]:
    masks = pictures_in(folder for folder in folders if folder.kind == "mask")
    photos = pictures_in(folder for folder in folders if folder.kind == "photo")
    if masks and photos:
        return masks, photos
    unnamed = pictures_in(folder for folder in folders if folder.kind is None)
    everything = masks + photos + unnamed
    if beside_photos := masks_beside_photos(everything):
        return beside_photos, all_but(beside_photos, everything)
    if masks:  # as in CamVid, whose photos lie in `train`
        stems = {stem for mask in masks for stem in _stems(mask, "mask")}
        return masks, [file for file in unnamed if not stems.isdisjoint(_stems(file, "photo"))]
    if photos:
        return [], photos + unnamed
    masks = [file for file in unnamed if not file.name.lower().endswith(JPEG)]
    if not root_holds_masks:
        _refuse_one_name_in_two_folders(masks)
    return masks, all_but(masks, unnamed)


def pair_up(masks: list[File], photos: list[File]) -> list[Pair]:
    masks = _without_other_views([mask for mask in masks if not NOT_A_LABEL.search(mask.stem)])
    by_stem: defaultdict[tuple[Folder, str], list[File]] = defaultdict(list)
    for photo in _without_other_views(photos):
        for stem in _stems(photo, "photo"):
            by_stem[photo.folder, stem].append(photo)
    photo_folders = _photo_folders([*{mask.folder: 0 for mask in masks}], [*{photo.folder: 0 for photo in photos}])

    def photo_of(mask: File) -> File | None:
        for stem in _stems(mask, "mask"):
            matches = [photo for folder in photo_folders[mask.folder] for photo in by_stem.get((folder, stem), ())]
            if len(matches) > 1:
                raise _two_candidates(matches[0].path, matches[1].path, f"the photo of {mask.path}", "--images")
            if matches:
                return matches[0]
        return None

    pairs = [Pair(mask, photo_of(mask)) for mask in masks]
    if masks and photos and not any(pair.photo for pair in pairs):
        raise WhitecapError(
            f"No mask has a photo of the same name and split: {masks[0].path} and {photos[0].path}, for example. "
            "Name the two folders with --images and --masks, or --masks alone to do without photos."
        )
    _refuse_two_masks_of_one_frame(pairs)
    return pairs


def without_ending(stem: str, kind: str) -> str:
    lower = stem.lower()
    if not lower.endswith(ENDINGS[kind]):
        return stem
    return next(stem[: -len(ending)] for ending in ENDINGS[kind] if lower.endswith(ending))


def _stems(file: File, kind: str) -> tuple[str, ...]:
    stem = file.stem
    shared = without_ending(stem, kind)
    return (stem,) if shared == stem else (stem, shared)


def all_but(some: list[File], files: list[File]) -> list[File]:
    excluded = set(some)
    return [file for file in files if file not in excluded]


def masks_beside_photos(files: list[File]) -> list[File]:
    """Those named like x_mask.png, if some of them share a folder with a picture x."""
    for endings in (MASK_ENDINGS, ("_l",)):
        named = [file for file in files if file.stem.lower().endswith(endings)]
        others = {(file.folder, stem) for file in all_but(named, files) for stem in _stems(file, "photo") if named}
        if any((mask.folder, without_ending(mask.stem, "mask")) in others for mask in named):
            return named
    return []


def _without_other_views(files: list[File]) -> list[File]:
    endings: tuple[str, ...] = OTHER_VIEWS
    if any(file.stem.lower().endswith("_labelids") for file in files):
        endings += ("_labeltrainids",)
    return [file for file in files if not file.stem.lower().endswith(endings)] or files


def _photo_folders(mask_folders: list[Folder], photo_folders: list[Folder]) -> dict[Folder, list[Folder]]:
    """For each folder of masks, the folders in which its photos may lie."""
    masks_at, photos_at = _by_place(mask_folders), _by_place(photo_folders)
    found = {}
    for folder in mask_folders:
        neighbours, photos = masks_at[folder.place], photos_at[folder.place]
        candidates = [one for one in photos if one.split == folder.split]
        if not candidates:  # only one of the two halves is divided into splits
            taken = {one.split for one in neighbours}
            candidates = [one for one in photos if None in (one.split, folder.split) and one.split not in taken]
        if rivals := [one for one in neighbours if one.split == folder.split and one is not folder]:
            candidates = [one for one in candidates if one.qualifiers == folder.qualifiers]  # day1_masks, day1_images
            if not candidates:
                raise _two_candidates(folder.path, rivals[0].path, "the labels", "--masks")
        found[folder] = candidates
    return found


def _by_place(folders: list[Folder]) -> defaultdict[tuple[str, ...], list[Folder]]:
    groups = defaultdict(list)
    for folder in folders:
        groups[folder.place].append(folder)
    return groups


def _refuse_one_name_in_two_folders(files: list[File]) -> None:
    """Where no folder says what it holds, one of the two may be the photo."""
    seen: dict[tuple[str | None, str], File] = {}
    for file in files:
        first = seen.setdefault((file.folder.split, without_ending(file.stem, "mask")), file)
        if first.folder is not file.folder:
            raise _two_candidates(first.folder.path, file.folder.path, "the labels", "--masks and --images")


def _refuse_two_masks_of_one_frame(pairs: list[Pair]) -> None:
    mask_of: dict[object, File] = {}
    for mask, photo in pairs:
        first = mask_of.setdefault(photo or (mask.folder, mask.stem), mask)
        if first is not mask:
            raise _two_candidates(first.path, mask.path, "the label of one frame", "--masks")
    unpaired = [mask for mask, photo in pairs if photo is None]
    paired = {(mask.folder.split, mask.folder.place, mask.name): mask for mask, photo in pairs if photo and unpaired}
    for mask in unpaired:  # masks/v2/x.png beside masks/x.png
        place = mask.folder.place
        for shorter in (place[:-1], place[1:]):
            if rival := paired.get((mask.folder.split, shorter, mask.name)):
                raise _two_candidates(rival.path, mask.path, "the label of one frame", "--masks")


def _two_candidates(first: object, second: object, what: str, option: str) -> WhitecapError:
    return WhitecapError(
        f"Both {first} and {second} could be {what}. Move one away, or name the right folder with {option}."
    )
