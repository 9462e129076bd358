"""What a folder's name says about its files: whether they are photos or masks, and of which split."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Kind = Literal["photo", "mask", "other"]

TRAIN, TRAINVAL = "train", "trainval"
SPLIT_WORDS = {
    TRAIN: {"train", "training", "trn"},
    "val": {"val", "valid", "validation", "validate", "validating", "minival", "dev"},
    "test": {"test", "tests", "testing", "tst", "eval", "evaluation", "holdout", "heldout"},
}
SPLIT_OF = {word: split for split, words in SPLIT_WORDS.items() for word in words}
MASK_WORDS = {"mask", "masks", "label", "labels", "lbl", "lbls", "gt", "gts", "groundtruth", "seg", "segs"}
MASK_WORDS |= {"ann", "anns", "anno", "annos", "annot", "annots", "annotation", "annotations", "segmentationclass"}
PHOTO_WORDS = {"image", "images", "img", "imgs", "photo", "photos", "pics", "frames", "rgb"}
# Earlier versions, a model's guesses, and pictures that are made to be looked at.
NOT_LABELS = {"old", "backup", "backups", "bak", "copy", "deprecated", "obsolete", "previous", "generated"}
NOT_LABELS |= {"pred", "preds", "predict", "predicted", "prediction", "predictions", "pseudo", "inference", "results"}
NOT_LABELS |= {"preview", "previews", "overlay", "overlays", "thumbs", "thumbnails", "vis", "viz", "conditions"}
NOT_LABELS |= {"visualization", "visualizations", "visualisation", "visualisations"}
FILLERS = {"set", "sets", "data", "split", "list", "dir", "files", "names", "ids", "jpeg", "left", "fine", "coarse"}
KNOWN_WORDS = {*SPLIT_OF, *MASK_WORDS, *PHOTO_WORDS, *NOT_LABELS, *FILLERS}

# Phrases, and the names that known datasets and tools use, as the words above.
SYNONYMS = {
    r"(hold|held) out": "holdout",
    r"ground truths?|labeled approved|^segmentations?$": "masks",
    r"segmentation ?class ?(png)?": "segmentationclass ",
    r"frames with annotations|pylon camera node$|stills raw": "photos",
    r"(?<=images )tr$|(?<=labels )tr$": "train",  # nnU-Net
    r"(?<=images )ts$|(?<=labels )ts$": "test",
}
OTHER_CONTENT = r"\b(imus?|panoptic|instances?|segmentation ?object|images seq|label colou?r|masks human|depth)\b"


@dataclass(frozen=True)
class FolderName:
    kind: Kind | None
    split: str | None
    qualifiers: tuple[str, ...]  # the words that say neither
    is_plain: bool  # `val_masks` is, and `val_di_sole` is not


@lru_cache(maxsize=4096)
def parse_name(name: str) -> FolderName:
    words = words_of(name)
    splits = {SPLIT_OF[word] for word in words if word in SPLIT_OF}
    qualifiers = tuple(word for word in words if word not in {*SPLIT_OF, *MASK_WORDS, *PHOTO_WORDS})
    is_plain = all(word in KNOWN_WORDS or word.isdigit() for word in words)
    if TRAIN in splits and len(splits) > 1:
        splits = {TRAINVAL}
    return FolderName(_kind(words, is_plain), min(splits, default=None), qualifiers, is_plain)


def split_of(folders: Iterable[str]) -> str | None:
    """Where the names along a path disagree, a plain one beats a scene's, and a held-out split beats train."""
    names = [name for name in map(parse_name, folders) if name.split]
    names.sort(key=lambda name: (name.split == TRAINVAL, not name.is_plain, name.split == TRAIN))
    return names[0].split if names else None


def place_of(folders: Iterable[str]) -> tuple[str, ...]:
    """The part of a path that a mask and its photo share: the names less what says kind and split."""
    place = []
    for folder in folders:
        name = parse_name(folder)
        if name.kind is None:
            place += [word for word in name.qualifiers if word not in FILLERS] if name.split else [folder]
    return tuple(place)


def words_of(name: str) -> list[str]:
    """`TrainSet_v2` and `trainset-v2` as train, set, v and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    text = " ".join(re.findall(r"[^\W\d_]+|\d+", spaced))
    for pattern, synonym in SYNONYMS.items():
        text = re.sub(pattern, synonym, text)
    return [word for token in text.split() for word in _known_parts(token) or [token]]


def _known_parts(token: str) -> list[str] | None:
    """`trainannot` as train and annot. None unless all of it is known words."""
    if token in KNOWN_WORDS:
        return [token]
    for length in range(len(token) - 1, 1, -1):
        if token[:length] in KNOWN_WORDS and (rest := _known_parts(token[length:])):
            return [token[:length], *rest]
    return None


def _kind(words: list[str], is_plain: bool) -> Kind | None:
    says_mask = not MASK_WORDS.isdisjoint(words)
    says_photo = not PHOTO_WORDS.isdisjoint(words)
    warnings = NOT_LABELS.intersection(words)
    if says_photo:
        warnings -= {"vis"}  # visible light
    if re.search(OTHER_CONTENT, " ".join(words)) or (warnings and (says_mask or says_photo or is_plain)):
        return "other"
    if says_mask and says_photo and "and" in words:
        return None
    if says_mask:
        return "mask"
    return "photo" if says_photo else None
