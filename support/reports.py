"""A large output folder's report, without the wait for its samples."""

import json
from pathlib import Path

from support.tools import records, write
from whitecap.report.page import write_report


def with_made_up_records(out: Path, count: int) -> None:
    """Copies of the folder's own, which share its pictures. One in a hundred is rejected."""
    real = [record for record in records(out) if record["status"] == "kept"]
    lines = []
    for index in range(count):
        record = real[index % len(real)] | {"name": f"frame-{index}", "scores": {"agreement": index % 1000 / 1000}}
        record["variant"] = index // len(real)
        if index % 100 == 0:
            record |= {"status": "rejected", "reason": "lost object: buoy", "image": None, "mask": None}
        lines.append(json.dumps(record) + "\n")
    write(out / "samples.jsonl", "".join(lines))
    write_report(out)
