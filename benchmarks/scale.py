"""Every command on small and large input, on the starter, and a long run's memory.

python -m benchmarks.scale
"""

import os
import shutil
import tempfile
import time
from pathlib import Path

import psutil

import whitecap
from benchmarks.budget import command_seconds
from benchmarks.common import DATA, bundle, print_table, timed
from whitecap.datasets.class_files import BUILT_IN
from whitecap.report.page import write_report

SOURCES, SAMPLES = 100_000, 5000


def large_dataset(folder: Path) -> Path:
    """Hard links to MaSTr1325's pairs at 512x384, in 100 folders."""
    pairs = whitecap.Dataset.open(shutil.copytree(DATA / "mastr1325-layout", folder.with_name("pairs"))).sources
    for index in range(SOURCES):
        source = pairs[index % len(pairs)]
        for path, target in (
            (source.mask, f"masks/{index // 1000}/{index}.png"),
            (source.photo, f"images/{index // 1000}/{index}.jpg"),
        ):
            (folder / target).parent.mkdir(parents=True, exist_ok=True)
            os.link(path, folder / target)
    shutil.copyfile(BUILT_IN["mastr1325"], folder / "classes.csv")
    return folder


def main() -> None:
    starter, small = bundle("starter-marine", "marine", starter=True), DATA / "mastr1325-layout"
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        large, quick = large_dataset(out / "large"), ["--no-filter", "--plan", "small-4"]
        commands = {
            "--help": ["--help"],
            "doctor": ["doctor"],
            "inspect, 12 pairs": ["inspect", small],
            "inspect, 50 of 1920x1080": ["inspect", DATA / "lars"],
            "inspect, 1,192 colour masks": ["inspect", DATA / "mastr1325-256"],
            "build": ["build", starter],
            "run, 12 samples on small-4, unchecked": ["run", starter, small, "-o", out / "a", *quick],
            "run, 50 of 1920x1080, likewise": ["run", starter, DATA / "lars/val", "-o", out / "b", *quick],
            "merge, 50 samples": ["merge", out / "b", "-o", out / "c"],
            "check, 12 pairs, fitting on 12": ["check", starter, small, "--reference", small],
            "check, 50 of 1920x1080, head cached": ["check", starter, DATA / "lars", "--reference", small],
        }
        shutil.rmtree(starter / "heads", ignore_errors=True)
        rows = [[name, f"{command_seconds(words)[0]:.2f} s"] for name, words in commands.items()]

        whitecap.build(starter, sizes=["64x64"])
        start, memory = time.perf_counter(), []
        samples = whitecap.run(starter, large, out / "long", filter=False, plan="small-4", steps=1, size="64x64")
        for done, _ in zip(range(1, SAMPLES + 1), samples, strict=False):
            if done == 1:
                rows.append(
                    [f"run(), {SOURCES:,} sources, to the first sample", f"{time.perf_counter() - start:.1f} s"]
                )
            if done % 1000 == 0:
                memory.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
        samples.close()
        rows.append(["resident memory after each 1,000 samples", f"{', '.join(memory)} MB"])
        rows.append([f"report of {SAMPLES:,} samples", f"{timed(lambda: write_report(out / 'long'))[0]:.2f} s"])
    print_table(["", "measured"], rows)


if __name__ == "__main__":
    main()
