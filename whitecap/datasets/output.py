"""The folder that a run writes. A sample's files are on the disk before its line records it."""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from PIL import Image

from whitecap.arrays import Mask, Photo
from whitecap.datasets.class_files import classes_csv
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.mirror import MARKED, Mirror
from whitecap.datasets.sample import Record, Sample
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.files import PARTIAL, make_folder, whole_file, write_whole

FORMAT = 1
RUN_FILE, RECORDS_FILE, LOCK_FILE = "run.json", "samples.jsonl", ".lock"
# In the order of writing. Loaders list images, so an image comes last and always has its mask.
PICTURES = {"condition": "conditions", "mask": "masks", "image": "images"}
OUR_FILE = re.compile(r"[\w-]+-[0-9a-f]{12}-\d{3,}\.png(\.partial)?")


class OutputFolder:
    """`identity` is what must not differ between two runs into one folder."""

    def __init__(
        self, path: Path, identity: Record, keep_conditions: bool = False, mirror: Mirror | None = None
    ) -> None:
        self.path, self._mirror = path, mirror
        self._identity, self._keep_conditions = json.loads(json.dumps(identity)), keep_conditions
        self._refuse_strangers()

    def records(self) -> Iterator[Record]:
        return read_records(self.path)

    def finished(self) -> Iterator[Record]:
        """Failed samples are tried again, and so are those whose files were deleted."""
        for record in self.records():
            files = [self.path / record[kind] for kind in ("image", "mask") if record[kind]]
            if record["status"] != "failed" and all(file.exists() for file in files):
                yield record

    @contextmanager
    def writing(self, facts: Record, classes: ClassTable) -> Iterator[None]:
        make_folder(self.path)
        lock = FileLock(self.path / LOCK_FILE, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise WhitecapError(f"Another run is writing to {self.path}. Wait, or choose another folder.") from None
        try:
            self._refuse_strangers()
            earlier = read_run(self.path) if (self.path / RUN_FILE).exists() else {}
            self._write_run({**facts, "format": FORMAT, "seconds": earlier.get("seconds", {}), **self._identity})
            write_whole(self.path / "classes.csv", classes_csv(classes).encode())
            for name, text in self._mirror.table_files().items() if self._mirror else ():
                write_whole(self.path / name, text.encode())
            self._drop_unfinished()
            yield
        finally:
            lock.release()

    def add(self, sample: Sample, source: Source) -> None:
        files: dict[str, tuple[str, bytes]] = {}
        for kind, folder in PICTURES.items() if sample.status == "kept" else ():
            picture = getattr(sample, kind)
            if picture is not None and (self._keep_conditions if kind == "condition" else not self._mirror):
                files[kind] = f"{folder}/{sample.name}.png", _png(picture)
        if self._mirror and sample.image is not None and sample.mask is not None:
            files |= self._mirror.files(source, sample.variant, sample.image, sample.mask)
        paths = {kind: path for kind, (path, _) in files.items()}
        self.store(sample.record() | {"image": None, "mask": None} | paths, dict(files.values()))

    def store(self, record: Record, files: Mapping[str, bytes]) -> None:
        for file in files:
            if (self.path / file).exists() or ".." in Path(file).parts or Path(file).is_absolute():
                raise WhitecapError(f"{record['source']} would overwrite {file}, or write outside {self.path}.")
        try:
            for file, data in files.items():
                make_folder((self.path / file).parent)
                write_whole(self.path / file, data)
            with (self.path / RECORDS_FILE).open("ab") as log:
                log.write(_line(record))
                log.flush()
                os.fsync(log.fileno())
        except OSError:  # a full disk; after a kill, the next run does this
            for file in reversed(list(files)):
                (self.path / file).unlink(missing_ok=True)
            raise

    def add_seconds(self, by_stage: Mapping[str, float]) -> None:
        run = read_run(self.path)
        run["seconds"] |= {stage: round(run["seconds"].get(stage, 0) + more, 2) for stage, more in by_stage.items()}
        self._write_run(run)

    def _write_run(self, run: Record) -> None:
        write_whole(self.path / RUN_FILE, json.dumps(run, indent=1).encode())

    def _refuse_strangers(self) -> None:
        if not (self.path / RUN_FILE).exists():
            harmless = {LOCK_FILE, RUN_FILE + PARTIAL, ".DS_Store", "lost+found"}
            if self.path.is_file() or {path.name for path in self.path.glob("*")} - harmless:
                raise WhitecapError(f"{self.path} holds other files. Choose a new or empty folder for the output.")
            return
        try:
            stored = read_run(self.path)
            later = stored["format"] > FORMAT
            found = {"bundle": stored["bundle"], **stored["settings"]}
        except (ValueError, KeyError, TypeError):
            raise WhitecapError(f"{self.path} holds other files: its {RUN_FILE} is not Whitecap's.") from None
        if not (self.path / RECORDS_FILE).exists() and any(self.path.glob("*/*")):
            raise WhitecapError(f"{self.path} has lost its {RECORDS_FILE}, without which its samples would be removed.")
        if later:
            raise WhitecapError(f"{self.path} was written by a later Whitecap. Upgrade this one.")
        for key, wanted in {"bundle": self._identity["bundle"], **self._identity["settings"]}.items():
            if found.get(key) != wanted:
                raise WhitecapError(
                    f"{self.path} holds a run that differs in its {key}. Choose another folder, "
                    f"or resume with the settings in its {RUN_FILE}."
                )

    def _drop_unfinished(self) -> None:
        """Only files with names that a run gives are deleted. Whatever else users put here stays."""
        recorded: set[str | None] = set()
        with whole_file(self.path / RECORDS_FILE) as log:
            for record in self.finished():
                recorded.update(record.get(kind) for kind in PICTURES)
                log.write(_line(record))
        mirrors = self._identity["settings"]["layout"] == "source"
        patterns = ["**/*"] if mirrors else [f"{folder}/*" for folder in PICTURES.values()]
        for path in [path for pattern in patterns for path in self.path.glob(pattern)]:
            is_ours = OUR_FILE.fullmatch(path.name) or (mirrors and MARKED.search(path.name))
            if is_ours and path.is_file() and path.relative_to(self.path).as_posix() not in recorded:
                path.unlink()


def read_run(folder: Path) -> Record:
    run: Record = json.loads((folder / RUN_FILE).read_bytes())
    return run


def read_records(folder: Path) -> Iterator[Record]:
    """A last line that a power cut tore is no record."""
    path = folder / RECORDS_FILE
    if not path.exists():
        return
    with path.open("rb") as log:
        for number, line in enumerate(log, 1):
            try:
                yield json.loads(line)
            except ValueError:
                if line.strip() and log.read().strip():
                    raise WhitecapError(f"Line {number} of {path} is damaged. Mend or delete that line.") from None


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _png(picture: Photo | Mask) -> bytes:
    file = io.BytesIO()
    # Higher levels take several times as long on a photo, for a file that is a tenth smaller.
    Image.fromarray(picture).save(file, "PNG", compress_level=1)
    return file.getvalue()
