"""An output folder's two accounts of itself: run.json, and a line in samples.jsonl for each sample."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from whitecap.errors import WhitecapError
from whitecap.progress import Progress, silent

RUN_FILE, RECORDS_FILE = "run.json", "samples.jsonl"
VETOED, WITHDRAWN = ASIDE_FOLDERS = "vetoed", "withdrawn"  # two statuses, and the folders of their samples
RECORD_FIELDS = {"name", "source", "variant", "status", "image", "mask", "source_digest"}
Record = dict[str, Any]


def read_run(folder: Path) -> Record:
    path = folder / RUN_FILE
    if not path.is_file():
        raise WhitecapError(f"{folder} is not the output of a run: it has no {RUN_FILE}.")
    try:
        run: Record = json.loads(path.read_bytes())
        if isinstance(run["format"], int) and run["bundle"] and run["settings"]["classes"] and "seconds" in run:
            return run
    except (ValueError, KeyError, TypeError):
        pass
    raise WhitecapError(
        f"{folder} holds other files, or its {RUN_FILE} is damaged. Copy that file again, or choose another folder."
    )


def read_records(folder: Path, progress: Progress = silent) -> Iterator[Record]:
    """A last line that a power cut tore is no record."""
    path = folder / RECORDS_FILE
    if not path.exists():
        return
    length = path.stat().st_size
    with path.open("rb") as log:
        for number, line in enumerate(log, 1):
            if number % 1000 == 0:
                progress("Reading the folder's records, in kB", log.tell() / 1000, length / 1000)
            if record := _parsed(line):
                yield record
            elif b"\r{" in line:
                raise WhitecapError(f"The lines of {path} end in CR alone. Save it with LF or CRLF line endings.")
            elif line.strip() and log.read().strip():
                raise WhitecapError(f"Line {number} of {path} is damaged. Mend or delete that line.")


def is_final(record: Record) -> bool:
    """A sample that failed, or whose further attempts were skipped for time, is tried again by the next run."""
    return record["status"] != "failed" and not record.get("attempts_left")


def status_of(record: Record) -> str:
    """As it is shown: a source that had nothing to draw is skipped, and not rejected."""
    return "skipped" if record["status"] == "rejected" and record.get("skipped") else record["status"]


def record_line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and record.keys() >= RECORD_FIELDS else None
