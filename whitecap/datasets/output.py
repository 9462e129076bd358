"""The folder that a run writes. A sample's files are on the disk before its record, and no picture is overwritten."""

import io
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from whitecap.datasets.class_files import classes_csv, parse_classes
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.images import opened
from whitecap.datasets.journal import begin_sample, end_sample, remove_unfinished
from whitecap.datasets.masks import DESCRIPTIONS
from whitecap.datasets.provenance import marked_file
from whitecap.datasets.records import RECORDS_FILE, RUN_FILE, Record, is_final, read_records, read_run, record_line
from whitecap.datasets.sample import Sample
from whitecap.datasets.source_layout import SourceLayoutWriter
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.files import is_inside, make_folder, partial_path, whole_file, write_whole

FORMAT = 2
LOCK_FILE, CLASSES_FILE = ".lock", "classes.csv"
# In the order of writing. Loaders list images, so an image comes last and always has its mask.
PICTURES = {"condition": "conditions", "mask": "masks", "image": "images"}
Files = dict[str, tuple[str, bytes]]  # each kind of picture's path and content


class FileInTheWayError(WhitecapError):
    """It fails one sample, not the run."""


class OutputFolder:
    """`identity` is what must not differ between two runs into one folder."""

    def __init__(
        self, path: Path, identity: Record, keep_conditions: bool = False, layout: SourceLayoutWriter | None = None
    ) -> None:
        self.path = path
        self._identity = json.loads(json.dumps(identity))
        self._keep_conditions = keep_conditions
        self._layout = layout
        self._require_same_run()

    def finished(self) -> Iterator[Record]:
        """A sample whose files were deleted is made again."""
        for record in read_records(self.path):
            if is_final(record) and self.has_files_of(record):
                yield record

    def has_files_of(self, record: Record) -> bool:
        return all((self.path / record[kind]).exists() for kind in ("image", "mask") if record[kind])

    @contextmanager
    def writing(self, facts: Record, shards: Record) -> Iterator[None]:
        make_folder(self.path)
        lock = FileLock(self.path / LOCK_FILE, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise WhitecapError(f"Another run is writing to {self.path}. Wait, or choose another folder.") from None
        try:
            self._require_same_run()
            earlier = read_run(self.path) if (self.path / RUN_FILE).exists() else {}
            carried = {"seconds": earlier.get("seconds", {}), "shards": earlier.get("shards", {}) | shards}
            self._write_run({**facts, "format": FORMAT, **carried, **self._identity})
            remove_unfinished(self.path)
            self.compact_records(keep_unfinished=False)
            self._write_class_tables(earlier)
            yield
        finally:
            lock.release()

    def add(self, sample: Sample, files: Files) -> Sample:
        """Returns the sample as it was recorded."""
        paths = {"image": None, "mask": None} | {kind: path for kind, (path, _) in files.items()}
        try:
            self.store(sample.record() | paths, dict(files.values()))
        except FileInTheWayError as error:
            return self.add(sample.failed(str(error)), {})
        return sample

    def store(self, record: Record, files: Mapping[str, bytes]) -> None:
        new = {name: content for name, content in files.items() if not self._holds_already(name, content)}
        try:
            if new:
                begin_sample(self.path, new)
            for name, content in new.items():
                make_folder((self.path / name).parent)
                write_whole(self.path / name, content)
            with (self.path / RECORDS_FILE).open("ab") as log:
                log.write(record_line(record))
                log.flush()
                os.fsync(log.fileno())
        except BaseException:  # a full disk or a signal; after a kill, the next run does this
            remove_unfinished(self.path)
            raise
        end_sample(self.path)

    def compact_records(self, keep_unfinished: bool) -> None:
        """Leaves the last record of each sample that was made more than once, and no torn line."""
        left = Counter(record["name"] for record in read_records(self.path) if is_final(record))
        if keep_unfinished and max(left.values(), default=1) == 1:
            return
        with whole_file(self.path / RECORDS_FILE) as log:
            for record in read_records(self.path):
                if not is_final(record):
                    is_wanted = keep_unfinished
                else:
                    left[record["name"]] -= 1
                    is_wanted = left[record["name"]] == 0
                if is_wanted:
                    log.write(record_line(record))

    def add_seconds(self, by_stage: Mapping[str, float]) -> None:
        run = read_run(self.path)
        run["seconds"] |= {stage: round(run["seconds"].get(stage, 0) + more, 2) for stage, more in by_stage.items()}
        self._write_run(run)

    def write_if_missing(self, name: str, content: bytes) -> None:
        """For files that a user may have edited."""
        if not (self.path / name).exists():
            make_folder((self.path / name).parent)
            write_whole(self.path / name, content)

    def files_of(self, sample: Sample, source: Source) -> Files:
        """It only encodes, so any thread may call it."""
        if sample.image is None or sample.mask is None:
            return {}
        files: Files = {}
        if self._keep_conditions and sample.condition is not None:
            files = _flat_file(sample, "condition", sample.condition)
        if self._layout:
            return files | self._layout.files(source, sample.variant, sample.image, sample.mask)
        return files | flat_files(sample)

    def _holds_already(self, name: str, content: bytes) -> bool:
        """A file that lost its record, or its partner, is taken back if it is the picture that was just made."""
        path = self.path / name
        if not is_inside(name):
            raise WhitecapError(f"{name} would be written outside {self.path}.")
        if not os.path.lexists(path):
            return False
        try:
            with opened(path) as present, Image.open(io.BytesIO(content)) as made:
                if np.array_equal(np.asarray(present), np.asarray(made)):
                    return True
        except WhitecapError:
            pass
        raise FileInTheWayError(
            f"{path} is there already, and is not the picture that this run made. It was left as it is. "
            f"Put back its sample's other file and its line in {RECORDS_FILE}, or move it away to have it made again."
        )

    def _write_run(self, run: Record) -> None:
        write_whole(self.path / RUN_FILE, json.dumps(run, indent=1).encode())

    def _write_class_tables(self, earlier: Record) -> None:
        path, table = self.path / CLASSES_FILE, self._identity["settings"]["classes"].encode()
        if not path.exists() or (earlier and path.read_bytes() == earlier["settings"]["classes"].encode()):
            write_whole(path, table)
        for name, text in self._layout.table_files().items() if self._layout else ():
            self.write_if_missing(name, text.encode())

    def _require_same_run(self) -> None:
        if not (self.path / RUN_FILE).exists():
            harmless = {LOCK_FILE, partial_path(self.path / RUN_FILE).name, ".DS_Store", "lost+found"}
            if self.path.is_file() or {path.name for path in self.path.glob("*")} - harmless:
                raise WhitecapError(f"{self.path} holds other files. Choose a new or empty folder for the output.")
            return
        stored = read_run(self.path)
        if stored["format"] > FORMAT:
            raise WhitecapError(f"{self.path} was written by a later Whitecap. Upgrade this one.")
        if not (self.path / RECORDS_FILE).exists() and any(self.path.glob("*/*")):
            raise WhitecapError(f"{self.path} has lost its {RECORDS_FILE}. Put it back, or choose another folder.")
        found = {"bundle": stored["bundle"], **stored["settings"]}
        for key, wanted in {"bundle": self._identity["bundle"], **self._identity["settings"]}.items():
            if not (self._has_same_classes(found[key], wanted) if key == "classes" else found.get(key) == wanted):
                raise WhitecapError(
                    f"{self.path} holds a run that differs in its {key}. Choose another folder, "
                    f"or resume with the settings in its {RUN_FILE}."
                )

    def _has_same_classes(self, stored_text: str, wanted_text: str) -> bool:
        """A class without a role is in no sample yet, so it may still be given one."""
        stored, wanted = parse_classes(stored_text), parse_classes(wanted_text)
        if any(one.is_background and one.role == "ignore" for one in set(stored) - set(wanted)):
            raise WhitecapError(
                f"{self.path} was made with 'background' as its ignore class, so its samples label doubtful pixels "
                "as background. Choose a new folder. Only if your training ignores background, go on with this "
                f"one by passing --classes {self.path / CLASSES_FILE}"
            )
        open_ids = {one.id for one in stored if not one.role}
        return all(one.id in open_ids for one in set(stored) ^ set(wanted))


def flat_files(sample: Sample) -> Files:
    if sample.image is None or sample.mask is None:
        return {}
    return _flat_file(sample, "mask", sample.mask, DESCRIPTIONS["ids"]) | _flat_file(sample, "image", sample.image)


def _flat_file(sample: Sample, kind: str, picture: np.ndarray, description: str = "") -> Files:
    return {kind: (f"{PICTURES[kind]}/{sample.name}.png", marked_file(Image.fromarray(picture), ".png", description))}


def stored_settings(folder: Path) -> Record | None:
    """What the folder's samples were made with, if it holds a run."""
    return read_run(folder)["settings"] if (folder / RUN_FILE).exists() else None


def identity_of(bundle_digest: str, classes: ClassTable, settings: Record) -> Record:
    return {"bundle": bundle_digest, "settings": settings | {"classes": classes_csv(classes)}}
