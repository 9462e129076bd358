"""`--budget`, `--latency` and `--dry-run` through the command line, on the starters and a real clock.

python -m benchmarks.budget
"""

import math
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import whitecap
from benchmarks.common import command_seconds, print_table, timed
from support.bundles import bundle
from support.data import DATA
from support.tools import records
from whitecap.datasets.class_files import classes_csv

BUDGETS = np.linspace(12, 21, 10)  # seconds
LARGE = 4000, 3000
Row = tuple[str, str]


def forecasts(run: list[object], out: Path) -> Iterator[Row]:
    for count in (2, 5):
        printed = command_seconds([*run, "-o", out / "none", "--count", count, "--dry-run"])[1]
        forecast = float(re.search(r"samples in ([\d.]+) s", printed)[1])
        real = command_seconds([*run, "-o", out / f"forecast-{count}", "--count", count])[0]
        yield f"forecast of {12 * count} samples", f"{forecast:.1f} s, against {real:.1f} s"


def latency(run: list[object], out: Path) -> Iterator[Row]:
    command_seconds([*run, "-o", out / "alone", "--latency", "1m"])
    usual = np.median([record["seconds"] for record in records(out / "alone") if "earlier" not in record])
    limit = round(1.5 * float(usual), 2)
    command_seconds([*run, "-o", out / "latency", "--count", 5, "--latency", f"{limit}s"])
    in_time = [record["seconds"] <= limit for record in records(out / "latency")]
    yield f"--latency {limit}s", f"{sum(in_time)} of {len(in_time)} samples in time"


def budgets(run: list[object], out: Path) -> Iterator[Row]:
    for name, some, slow_from in (("steady", BUDGETS[::2], math.inf), ("half speed from midway", BUDGETS[1::2], 0.5)):
        shares = []
        for budget in some:
            words = [*run, "-o", out / str(budget), "--count", 99, "--budget", f"{budget}s"]
            shares.append(command_seconds(words, slow_from * budget)[0] / budget)
        ended = f"{sum(share <= 1 for share in shares)} of {len(shares)} in time"
        yield f"--budget, {name}", f"{ended}, using {min(shares):.0%} to {max(shares):.0%}"


def one_budget(name: str, words: list[object], out: Path, budget: int) -> Row:
    def run() -> str:
        try:
            command_seconds([*words, "-o", out, "--budget", f"{budget}s"])
        except subprocess.CalledProcessError:
            return "refused"
        return f"{len(records(out))} samples"

    seconds, outcome = timed(run)
    return f"--budget {budget}s, {name}", f"{outcome}, after {seconds:.1f} s"


def cold_starts(starter: Path, run: list[object], out: Path) -> Iterator[Row]:
    """With no fitted head."""
    shutil.rmtree(starter / "heads", ignore_errors=True)
    yield one_budget("cold", [*run, "--count", 99], out / "too-short", 6)
    shutil.rmtree(starter / "heads", ignore_errors=True)
    yield one_budget("cold", [*run, "--count", 99], out / "cold", 30)


def large_photos(out: Path) -> Iterator[Row]:
    """300 links to one of RUGD's pairs, enlarged to 12 megapixels."""
    rugd, folder = whitecap.Dataset.open(DATA / "rugd"), out / "large"
    source = rugd.sources[0]
    for part, suffix, path, resample in (
        ("masks", "png", source.mask, Image.Resampling.NEAREST),
        ("images", "jpg", source.photo, Image.Resampling.BICUBIC),
    ):
        (folder / part).mkdir(parents=True)
        Image.open(path).resize(LARGE, resample).save(first := folder / part / f"0.{suffix}")
        for index in range(1, 300):
            first.with_stem(str(index)).hardlink_to(first)
    (folder / "classes.csv").write_text(classes_csv(rugd.classes))
    run = ["run", bundle("starter-snow", "snow", starter=True), folder, "--plan", "steps-3", "--no-filter"]
    needed = command_seconds([*run, "-o", out / "one-large", "--limit", 1])[0]
    yield "one 12-megapixel repaint, with no budget", f"{needed:.1f} s"
    for factor in (0.4, 1.5, 3):
        yield one_budget("12-megapixel photos", run, out / f"large-{factor}", round(factor * needed))


def main() -> None:
    starter = bundle("starter-paper", "marine-paper", starter=True)
    run = ["run", starter, DATA / "mastr1325-layout", "--plan", "steps-10"]
    rows = []
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        cases = large_photos(out), cold_starts(starter, run, out), forecasts(run, out), latency(run, out)
        for case in (*cases, budgets(run, out)):
            for row in case:
                rows.append(row)
                print(row, flush=True)
    print_table(["", "measured"], rows)


if __name__ == "__main__":
    main()
