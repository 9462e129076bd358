"""Ranking a camera's frames within a budget: the wait for the first sample, and memory.

python -m benchmarks.frames

The frames are links to LaRS's 50 photos, which are mostly HD JPEGs. Each link is decoded by itself.
"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import whitecap
from benchmarks.common import print_table
from support.bundles import bundle
from support.data import DATA, lars

COUNTS = 1000, 10_000
BUDGET = 100  # seconds
PAIRS = DATA / "mastr1325-layout"


def measured(starter: Path, count: int) -> list[object]:
    photos = [source.photo.resolve() for source in lars().sources]
    with tempfile.TemporaryDirectory() as name:
        frames = Path(name, "frames")
        frames.mkdir()
        for number in range(count):
            (frames / f"{number:06d}.jpg").symlink_to(photos[number * len(photos) // count])
        start, waits = time.monotonic(), {}
        options = {"frames": frames, "budget": BUDGET, "plan": "small-10", "count": 2}
        with whitecap.run(starter, PAIRS, Path(name, "out"), **options) as run:
            for sample in run:
                waits.setdefault("frame" in sample.details, time.monotonic() - start)
        seconds = time.monotonic() - start
    ranked, made = len(run.queue.frames.index.thumbnails), run.summary.statuses.total()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return [count, ranked, f"{waits[False]:.1f}", f"{waits[True]:.1f}", made, f"{seconds:.0f}", f"{peak:.0f}"]


if __name__ == "__main__":
    starter = bundle("starter-marine", "marine", starter=True)
    whitecap.check(starter, PAIRS, PAIRS)  # fits the head
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.starmap(measured, [(starter, count) for count in COUNTS], chunksize=1)
    headings = "first sample, s", "first from a frame, s", "samples", "in all, s", "peak memory, MB"
    print_table(["frames", "ranked", *headings], rows)
