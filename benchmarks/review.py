"""What a large output folder costs: opening its report, a veto, and the start of another run.

python -m benchmarks.review

The folder has 20,000 records. They are copies of 50 samples of LaRS's photos, whose pictures they share.
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.common import command_seconds, print_table
from benchmarks.trainings import starter
from support.data import DATA
from support.reports import with_made_up_records
from support.tools import read, records, save

SAMPLES = 20_000
OPENINGS = 5
SHOWN = "() => [...document.images].every(one => one.complete)"


def page_seconds(report: Path) -> tuple[float, float]:
    """Until its first pictures are shown, and for a change of filter. Each is a median."""
    openings, filterings = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(OPENINGS):
            page = browser.new_context().new_page()
            start = time.perf_counter()
            page.goto(report.as_uri())
            page.wait_for_function(SHOWN)
            page.screenshot(type="jpeg")  # which waits for them to be decoded
            opened = time.perf_counter()
            page.select_option("[name=order]", "lowest score")
            openings.append(opened - start)
            filterings.append(time.perf_counter() - opened)
            page.close()
    return statistics.median(openings), statistics.median(filterings)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        data, out = shutil.copytree(DATA / "lars/val", Path(name, "data")), Path(name, "out")
        run = ["run", starter(), data, "-o", out, "--plan", "small-10"]
        command_seconds(run)
        command_seconds(run)
        rows = [["a run with nothing to do, 50 samples", command_seconds(run)[0]]]
        for path in data.glob("*/*"):
            path.chmod(0o644)
            save(path, read(path))
        rows.append(["the same, after every mask and photo was saved again", command_seconds(run)[0]])

        with_made_up_records(out, SAMPLES)
        opening, filtering = page_seconds(out / "report.html")
        rows += [[f"opening the report of {SAMPLES:,} samples", opening], ["ordering them by score", filtering]]
        rows.append(["a run with nothing to do", command_seconds([*run, "--total", 1])[0]])
        rows.append(["a veto", command_seconds(["veto", out, records(out)[1]["name"]])[0]])
    print_table(["", "seconds"], [[what, f"{seconds:.2f}"] for what, seconds in rows])


if __name__ == "__main__":
    main()
