"""report.html: one offline page for reviewing everything in an output folder."""

import os
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

import jinja2
import numpy as np

from whitecap.arrays import Floats
from whitecap.datasets.class_files import parse_classes
from whitecap.datasets.obstacle_sizes import SIZE_TITLES
from whitecap.datasets.records import Record, read_records, read_run, status_of
from whitecap.datasets.set_aside import files_of
from whitecap.datasets.summary import Summary
from whitecap.files import write_whole
from whitecap.report.previews import colour_lookup, overlay_colours, read_previews

TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
REPORT_FILE = "report.html"
MOST_TRACES = 500


def write_report(folder: Path) -> None:
    run = read_run(folder)
    summary = Summary()
    diversity = Diversity()
    rows = []
    traces: list[Record] = []
    for record in read_records(folder):
        summary.add(record)
        diversity.add(record)
        rows.append(_row(record, run))
        if len(traces) < MOST_TRACES and record.get("s", [None])[0] is not None:
            traces.append(record)

    previews = defaultdict(list)
    for preview in read_previews(folder):
        previews[preview["name"]].append([preview["reason"], preview["jpeg"]])
    table = parse_classes(run["settings"]["classes"])
    colours = overlay_colours(table)
    page = TEMPLATES.get_template("page.html").render(
        run=run,
        summary=summary,
        colours={table[class_id].name: f"#{bytes(colour).hex()}" for class_id, colour in colours.items()},
        channels=(colour_lookup(table).T / 255).round(4).tolist(),
        data={"rows": rows, "previews": list(previews.items())},
        size_titles=SIZE_TITLES,
        styles=summary.style_rejections(),
        diversity=diversity.result(),
        traces={key: _trace(traces, key) for key in ("s", "cod")},
    )
    write_whole(folder / REPORT_FILE, page.encode(errors="replace"))


def _row(record: Record, run: Record) -> list[object]:
    """In the order that review.js reads. The pictures are the folder's own files, as addresses from the page."""
    files = files_of(record)
    paths = (record.get(f"{kind}_view") or files.get(kind) for kind in ("image", "mask"))
    addresses = [path and quote(os.fsencode(path)) for path in paths]
    holds_ids = run["settings"].get("layout") != "source" or "made_with" in record  # older formats have no views
    texts = [record.get(key) for key in ("name", "source", "weather", "reason", "prompt")]
    return [*texts, status_of(record), record["scores"], *addresses, holds_ids]


class Diversity:
    """The RMS difference, in levels of 255, between two samples' colour signatures."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(1))  # count, squares, then each value

    def add(self, record: Record) -> None:
        if "colours" in record and record["status"] == "kept":
            values = np.frombuffer(bytes.fromhex(record["colours"]), np.uint8).astype(float)
            self._sums[record["source"]] = self._sums[record["source"]] + np.r_[1, values @ values, values]

    def result(self) -> dict[str, float | None]:
        within = [_spread(sums) for sums in self._sums.values() if sums[0] > 1]
        everything = sum(self._sums.values(), np.zeros(1))
        return {
            "Between variants of one source": float(np.mean(within)) if within else None,
            "Between any two samples": _spread(everything) if everything[0] > 1 else None,
        }


def _spread(sums: Floats) -> float:
    count, squares, totals = sums[0], sums[1], sums[2:]
    return float(np.sqrt(max(2 * (squares - totals @ totals / count) / (count - 1) / len(totals), 0)))


def _trace(records: list[Record], key: str) -> list[tuple[float, ...]]:
    """For each step at which it was measured: the least, the median and the greatest."""
    steps = zip(*(record[key] for record in records), strict=False)
    return [tuple(np.quantile(values, [0, 0.5, 1]).tolist()) for values in steps if None not in values]
