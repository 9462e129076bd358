"""report.html: one offline page about everything in an output folder."""

from collections import defaultdict
from pathlib import Path

import jinja2
import numpy as np

from whitecap.arrays import Floats
from whitecap.datasets.class_files import parse_classes
from whitecap.datasets.records import Record, read_records, read_run
from whitecap.datasets.summary import Summary
from whitecap.files import write_whole
from whitecap.report.previews import overlay_colours, read_previews

TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
REPORT_FILE = "report.html"
MOST_ROWS = 20_000  # in the table of samples; the totals count every one
MOST_TRACES = 500


def write_report(folder: Path) -> None:
    summary, diversity = Summary(), Diversity()
    previews, rows, traces = list(read_previews(folder)), list[list[object]](), list[Record]()
    shown: dict[str, Record | None] = {preview["name"]: None for preview in previews}
    for record in read_records(folder):
        summary.add(record)
        diversity.add(record)
        if record["name"] in shown:
            shown[record["name"]] = record
        if len(rows) < MOST_ROWS:
            scores = ", ".join(f"{name} {value}" for name, value in record["scores"].items())
            rows.append([*map(record.get, ("name", "source", "status", "reason", "prompt")), scores, record["image"]])
        if len(traces) < MOST_TRACES and record.get("s", [None])[0] is not None:
            traces.append(record)

    run = read_run(folder)
    table = parse_classes(run["settings"]["classes"])
    colours = {table[class_id].name: f"#{bytes(colour).hex()}" for class_id, colour in overlay_colours(table).items()}
    page = TEMPLATES.get_template("page.html").render(
        run=run,
        summary=summary,
        colours=colours,
        previews=[preview | {"record": shown[preview["name"]]} for preview in previews if shown[preview["name"]]],
        styles=summary.style_rejections(),
        diversity=diversity.result(),
        traces={key: _trace(traces, key) for key in ("s", "cod")},
        rows=rows,
    )
    write_whole(folder / REPORT_FILE, page.encode(errors="replace"))


class Diversity:
    """The RMS difference, in levels of 255, between two samples' colour signatures."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(1))  # count, squares, then each value

    def add(self, record: Record) -> None:
        if "colours" in record:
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
