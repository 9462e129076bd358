"""The proof that a file is a run's own unfinished one. It is the only ground on which a run removes a file."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from whitecap.datasets.records import RECORDS_FILE
from whitecap.files import is_inside, partial_path, sha256_of, write_whole

JOURNAL_FILE = ".unfinished.json"


class Unfinished(BaseModel):
    files: dict[str, str]  # path: SHA-256. None of them was there before
    record_offset: int  # bytes into samples.jsonl, where the sample's record will start


def begin_sample(folder: Path, files: Mapping[str, bytes]) -> None:
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    entry = Unfinished(files=digests, record_offset=(folder / RECORDS_FILE).stat().st_size)
    write_whole(folder / JOURNAL_FILE, entry.model_dump_json().encode())


def end_sample(folder: Path) -> None:
    (folder / JOURNAL_FILE).unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """Removes what a sample that never got its record left, unless someone has changed it since."""
    try:
        entry = Unfinished.model_validate_json((folder / JOURNAL_FILE).read_bytes())
    except (FileNotFoundError, ValidationError):
        return
    if _lacks_its_record(folder / RECORDS_FILE, entry.record_offset):
        for name, digest in reversed(entry.files.items()):
            path = folder / name
            if is_inside(name):
                partial_path(path).unlink(missing_ok=True)
                if path.is_file() and sha256_of(path) == digest:
                    path.unlink()
    end_sample(folder)


def _lacks_its_record(log: Path, offset: int) -> bool:
    """A log that ends before `offset` was cut afterwards, and proves nothing."""
    if not log.exists() or log.stat().st_size < offset:
        return False
    with log.open("rb") as file:
        file.seek(offset)
        return not file.readline().endswith(b"\n")
