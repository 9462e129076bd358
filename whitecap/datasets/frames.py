"""Unlabelled frames: the photos in a folder, and the output folder's index of those that it has seen."""

from pathlib import Path
from typing import Any, NamedTuple

from whitecap.arrays import Size
from whitecap.datasets.folder_names import TRAIN
from whitecap.datasets.listing import PICTURE_TYPES, list_folders, pictures_in
from whitecap.datasets.sources import UNLABELLED, Source
from whitecap.errors import WhitecapError
from whitecap.files import append_json_lines, json_lines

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
        for line in json_lines(self._path) if self._path else ():
            self._take(line)
        self._follow_renamed_folders(self._unknown(files))
        if new := self._unknown(files):
            self._add({"intake": new})

    def source(self, name: str) -> Source:
        return Source(name, UNLABELLED, self._folder / self._files[name].path)

    def is_present(self, name: str) -> bool:
        return self._files[name] in self._present

    def add_thumbnail(self, name: str, thumbnail: Thumbnail | None) -> None:
        self._add({"name": name, "thumbnail": thumbnail and [thumbnail.size, thumbnail.pixels.hex()]})

    def store(self) -> None:
        """Only while the output folder is locked."""
        if self._path:
            append_json_lines(self._path, self._unwritten)
        self._unwritten.clear()

    def _unknown(self, files: list[FrameFile]) -> list[FrameFile]:
        known = set(self._files.values())
        return [file for file in files if file not in known]

    def _add(self, line: dict[str, Any]) -> None:
        self._take(line)
        self._unwritten.append(line)

    def _take(self, line: dict[str, Any]) -> None:
        if "intake" in line:
            self.intakes.append([self._named(FrameFile(*file)) for file in line["intake"]])
        elif "moved" in line:
            self._files[line["name"]] = FrameFile(*line["moved"])
        elif stored := line["thumbnail"]:
            self.thumbnails[line["name"]] = Thumbnail(Size(*stored[0]), bytes.fromhex(stored[1]))
        else:
            self.thumbnails[line["name"]] = None

    def _named(self, file: FrameFile) -> str:
        name = FRAME_PREFIX + file.path
        name = f"{name}#{file.length}" if name in self._files else name
        self._files[name] = file
        return name

    def _follow_renamed_folders(self, new: list[FrameFile]) -> None:
        """A frame that has gone, and a new one of its file name and length, are the same."""
        gone = {_without_folder(file): name for name, file in self._files.items() if file not in self._present}
        for file in new:
            if name := gone.pop(_without_folder(file), None):
                self._add({"name": name, "moved": file})


def _without_folder(file: FrameFile) -> FrameFile:
    return file._replace(path=file.path.rpartition("/")[2])


def _length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # a link may lead nowhere
