"""The folder that a run writes. A sample's files are on the disk before its record, and no picture is overwritten."""

import io
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from whitecap.datasets.images import opened
from whitecap.datasets.journal import begin_sample, end_sample, remove_unfinished
from whitecap.datasets.list_files import write_lists
from whitecap.datasets.masks import DESCRIPTIONS
from whitecap.datasets.provenance import marked_png
from whitecap.datasets.records import RECORDS_FILE, RUN_FILE, Record, is_final, read_records, read_run, record_line
from whitecap.datasets.run_file import CLASSES_FILE, made_with_in, require_same_run, stored_run, write_run
from whitecap.datasets.sample import Sample
from whitecap.datasets.set_aside import move_files
from whitecap.datasets.source_layout import SourceLayoutWriter
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.files import is_inside, make_folder, partial_path, whole_file, write_whole
from whitecap.progress import Progress, silent

LOCK_FILE = ".lock"
# In the order of writing. Loaders list images, so an image comes last and always has its mask.
PICTURES = {"condition": "conditions", "mask": "masks", "image": "images"}
VIEWS = ("mask_view", "image_view")  # copies for the report, of files that a browser cannot show
Files = dict[str, tuple[str, bytes]]  # each kind of picture's path and content
Change = Callable[[Record], Record]


class FileInTheWayError(WhitecapError):
    """It fails one sample, not the run."""


class OutputFolder:
    """`identity` is the bundle and the settings, which must agree with those of earlier runs into the folder."""

    def __init__(
        self, path: Path, identity: Record, keep_conditions: bool = False, layout: SourceLayoutWriter | None = None
    ) -> None:
        self.path = path
        self.identity = identity
        self._keep_conditions = keep_conditions
        self.layout = layout
        self._require_same_run()

    @classmethod
    def of_a_run(cls, path: Path) -> "OutputFolder":
        run = read_run(path)
        return cls(path, {key: run[key] for key in ("bundle", "settings")})

    def finished(self, progress: Progress = silent) -> Iterator[Record]:
        """Also those whose files the user has moved or deleted."""
        return filter(is_final, read_records(self.path, progress))

    @contextmanager
    def locked(self) -> Iterator[None]:
        make_folder(self.path)
        lock = FileLock(self.path / LOCK_FILE, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise WhitecapError(f"Another run is writing to {self.path}. Wait for it to end, or stop it.") from None
        try:
            self._require_same_run()
            remove_unfinished(self.path)
            yield
        finally:
            lock.release()

    @contextmanager
    def writing(self, facts: Record, review: Change) -> Iterator[None]:
        """`facts` go into run.json. `review` gets each finished record, and may set its sample aside."""
        with self.locked():
            earlier = stored_run(self.path)
            gathered = {
                "seconds": earlier.get("seconds", {}),
                "shards": earlier.get("shards", {}) | facts["shards"],
                "made_with": made_with_in(earlier) | facts["made_with"],
            }
            write_run(self.path, earlier | facts | gathered | self.identity)
            self._rewrite_records(keep_unfinished=False, change=review)
            self._put_in_place()
            self._write_class_tables(earlier)
            try:
                yield
            finally:
                self._write_lists()

    def amend(self, change: Change) -> None:
        """Changes finished records, and moves their files to match."""
        self.add_facts({"made_with": made_with_in(read_run(self.path))})  # older formats cannot hold the changes
        self._rewrite_records(keep_unfinished=True, change=change)
        self._put_in_place()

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

    def add_facts(self, facts: Record) -> None:
        write_run(self.path, read_run(self.path) | facts)

    def add_seconds(self, by_stage: Mapping[str, float]) -> None:
        seconds = read_run(self.path)["seconds"]
        sums = {stage: round(seconds.get(stage, 0) + more, 2) for stage, more in by_stage.items()}
        self.add_facts({"seconds": seconds | sums})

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
        if self.layout:
            return files | self.layout.files(source, sample)
        return files | flat_files(sample)

    def _rewrite_records(self, keep_unfinished: bool, change: Change) -> None:
        """Leaves the last record of each sample that was made more than once, and no torn line."""
        left = Counter(record["name"] for record in self.finished())
        with whole_file(self.path / RECORDS_FILE) as log:
            for record in read_records(self.path):
                if is_final(record):
                    left[record["name"]] -= 1
                    log.write(b"" if left[record["name"]] else record_line(change(record)))
                elif keep_unfinished:
                    log.write(record_line(record))

    def _put_in_place(self) -> None:
        move_files(self.path, self.finished())
        self._write_lists()

    def _write_lists(self) -> None:
        if self.identity["settings"].get("layout") == "source":
            write_lists(self.path, self.finished())

    def _holds_already(self, name: str, content: bytes) -> bool:
        """A file that lost its record is taken back if it is the picture that was just made."""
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
            f"Put back its line in {RECORDS_FILE}, or move it away to have it made again."
        )

    def _write_class_tables(self, earlier: Record) -> None:
        path, table = self.path / CLASSES_FILE, self.identity["settings"]["classes"].encode()
        if not path.exists() or (earlier and path.read_bytes() == earlier["settings"]["classes"].encode()):
            write_whole(path, table)
        for name, text in self.layout.table_files().items() if self.layout else ():
            self.write_if_missing(name, text.encode())

    def _require_same_run(self) -> None:
        if not (self.path / RUN_FILE).exists():
            harmless = {LOCK_FILE, partial_path(self.path / RUN_FILE).name, ".DS_Store", "lost+found"}
            if self.path.is_file() or {path.name for path in self.path.glob("*")} - harmless:
                raise WhitecapError(f"{self.path} holds other files. Choose a new or empty folder for the output.")
            return
        require_same_run(self.path, self.identity)
        if not (self.path / RECORDS_FILE).exists() and any(self.path.glob("*/*")):
            raise WhitecapError(f"{self.path} has lost its {RECORDS_FILE}. Put it back, or choose another folder.")


def flat_files(sample: Sample) -> Files:
    if sample.image is None or sample.mask is None:
        return {}
    return _flat_file(sample, "mask", sample.mask, DESCRIPTIONS["ids"]) | _flat_file(sample, "image", sample.image)


def _flat_file(sample: Sample, kind: str, picture: np.ndarray, description: str = "") -> Files:
    return {kind: (f"{PICTURES[kind]}/{sample.name}.png", marked_png(picture, description))}
