"""Unlabelled frames: the photos in a folder, and the output folder's index of those that it has seen."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from whitecap.arrays import Size
from whitecap.datasets.folder_names import TRAIN
from whitecap.datasets.listing import PICTURE_TYPES, list_folders, pictures_in
from whitecap.datasets.sources import UNLABELLED, Source
from whitecap.errors import WhitecapError

FRAME_PREFIX = "frames:"  # of a frame's name in records, which keeps it apart from a labelled source's
INDEX_FILE = ".frames.jsonl"


class FrameFile(NamedTuple):
    path: str  # below the folder
    length: int  # in bytes. A camera that starts its numbers again gives an old path to a new frame


class Thumbnail(NamedTuple):
    size: Size  # the frame's
    pixels: bytes


def list_frames(folder: Path) -> tuple[list[FrameFile], list[str]]:
    """Also sentences on what was left out."""
    folders = [one for one in list_folders(folder) if one.pictures]
    wanted = [one for one in folders if one.kind in (None, "photo") and one.split in (None, TRAIN)]
    frames = [FrameFile(file.path_from_root, _length(file.path)) for file in pictures_in(wanted)]
    others = [one for one in folders if one not in wanted]
    notes = []
    if others:
        notes.append(
            f"--frames left out {len(pictures_in(others))} pictures in folders such as {others[0].path}, whose names "
            "say that they are held out or are no photos. To use one, name that folder itself."
        )
    if not frames:
        hint = notes[0] if notes else f"Frames are {', '.join(PICTURE_TYPES)} files. Split a video with ffmpeg first."
        raise WhitecapError(f"{folder} holds no frames. {hint}")
    return frames, notes


class FrameIndex:
    """What a run has seen of the frames, so that the next one reads none twice and knows which are new.

    The frames that one run saw first are an intake. Without an output folder nothing is stored.
    """

    def __init__(self, folder: Path, files: list[FrameFile], out: Path | None) -> None:
        self._folder = folder
        self._present = set(files)
        self._path = out / INDEX_FILE if out else None
        self._unwritten: list[dict[str, Any]] = []
        self._files: dict[str, FrameFile] = {}  # by name
        self.intakes: list[list[str]] = []  # of names
        self.thumbnails: dict[str, Thumbnail | None] = {}  # None for a picture that cannot be used
        for line in self._stored_lines():
            self._take(line)
        known = set(self._files.values())
        if new := [file for file in files if file not in known]:
            self._add({"intake": new})

    def source(self, name: str) -> Source:
        return Source(name, UNLABELLED, self._folder / self._files[name].path)

    def is_present(self, name: str) -> bool:
        return self._files[name] in self._present

    def add_thumbnail(self, name: str, thumbnail: Thumbnail | None) -> None:
        self._add({"name": name, "thumbnail": thumbnail and [thumbnail.size, thumbnail.pixels.hex()]})

    def store(self) -> None:
        """Only while the output folder is locked."""
        if self._path and self._unwritten:
            with self._path.open("a") as file:  # the break comes first, to close a line that a kill tore
                file.writelines("\n" + json.dumps(line) for line in self._unwritten)
        self._unwritten.clear()

    def _add(self, line: dict[str, Any]) -> None:
        self._take(line)
        self._unwritten.append(line)

    def _take(self, line: dict[str, Any]) -> None:
        if "intake" in line:
            self.intakes.append([self._named(FrameFile(*file)) for file in line["intake"]])
        elif stored := line["thumbnail"]:
            self.thumbnails[line["name"]] = Thumbnail(Size(*stored[0]), bytes.fromhex(stored[1]))
        else:
            self.thumbnails[line["name"]] = None

    def _named(self, file: FrameFile) -> str:
        name = FRAME_PREFIX + file.path
        name = f"{name}#{file.length}" if name in self._files else name
        self._files[name] = file
        return name

    def _stored_lines(self) -> Iterator[dict[str, Any]]:
        if self._path and self._path.exists():
            with self._path.open("rb") as lines:
                for line in lines:
                    try:
                        yield json.loads(line)
                    except ValueError:
                        continue


def _length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # a link may lead nowhere
